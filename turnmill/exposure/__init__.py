"""What the model is shown, and how often."""
