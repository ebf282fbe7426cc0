"""Data that keeps arriving: which files are ready to commit, and how messages become files."""
