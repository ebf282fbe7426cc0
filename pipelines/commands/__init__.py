"""One module for each command. None imports Beam until it needs a pipeline."""
