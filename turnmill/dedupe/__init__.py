"""Choosing which episodes stay, by comparing their fingerprints across all blocks."""
