"""Which episodes each training step gets."""
