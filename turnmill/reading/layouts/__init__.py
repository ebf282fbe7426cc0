"""Applying a layout: `records` reads one record in Python, and `columns` a regular batch in Arrow."""
