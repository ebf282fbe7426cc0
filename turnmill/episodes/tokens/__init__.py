"""The tokens of a block's episodes. `episodes.tokenizer` says what they must be, one episode at a time.

Rendering and tokenizing each episode whole would repeat its history. So `placeholders` takes the texts out of
the messages, `skeletons` renders what is left, and `splitting` puts the texts back into `pieces`, which
episodes share. `encoding` works out an episode's counts from its pieces, and `fitting` holds it to
`max_tokens`. `template` checks what a chat template makes of an episode, and `escaping` keeps users' text
from becoming a control token.
"""
