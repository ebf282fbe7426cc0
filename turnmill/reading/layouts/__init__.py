"""From batches of records to blocks. Regular batches stay in Arrow; Python reads the others."""
