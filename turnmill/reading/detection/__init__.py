"""Finding a file's format and its records' layout. Where two are plausible, an error names both."""
