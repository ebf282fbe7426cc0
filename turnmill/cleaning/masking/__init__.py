"""Finding private data in text, and hiding it."""
