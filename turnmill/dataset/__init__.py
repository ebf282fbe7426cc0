"""What an output folder holds, and how its files are read and written."""
