"""From a file's bytes to batches of records. Nothing here knows what a conversation is."""
