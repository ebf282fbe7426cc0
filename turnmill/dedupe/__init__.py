"""Choosing which episodes stay: duplicates, quotas, near-duplicates and protected items."""
