"""Text that conversations share with each other, or with a protected set, compared word by word."""
