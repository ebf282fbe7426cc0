"""From utterances to turns: gathering rows, merging each speaker's run, and a turn's text and words."""
