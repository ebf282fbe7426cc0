"""From files to blocks of conversations."""
