"""Settling a shard's format and layout from its start. Where two readings are plausible, both are named."""
