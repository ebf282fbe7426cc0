"""From turns to episodes: merging, accumulating, splitting and deduping."""
