"""Anthropic's hh-rlhf, in which only a label after a blank line starts a turn."""

import re

OPENING = "\n\nHuman:"
LABEL = re.compile(r"(?:\A\s*|\n\n)(?P<colon>Human|Assistant):")
