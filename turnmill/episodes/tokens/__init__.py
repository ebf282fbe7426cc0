"""The tokens of a block's episodes. `episodes.tokenizer` says what they must be, one episode at a time.

Rendering and tokenizing each episode whole would repeat its history. So `splitting` makes each episode a list
of `pieces`, which episodes share, and `encoding` works out its counts from that list. `fitting` holds the
episodes to `max_tokens`. `template` checks what a chat template makes of an episode, and `escaping` keeps
users' text from becoming a control token.
"""
