"""From utterances to clean turns: gathering rows, merging each speaker's run, and the config's `steps`."""
