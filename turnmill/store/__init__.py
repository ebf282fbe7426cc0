"""What an output folder holds, and how it is read and committed."""
