"""The tokens of a block's episodes. `episodes.tokenizer` says what they must be, one episode at a time.

Rendering and tokenizing each episode whole would repeat its history. So a text is cut into `pieces`, a
template is rendered once for all episodes with the same roles (`skeletons`), and an episode becomes a list
of pieces (`splitting`). Its counts follow from that list (`encoding`). `search` finds the windows that fit
`max_tokens`, and `fitting` puts it all together.
"""
