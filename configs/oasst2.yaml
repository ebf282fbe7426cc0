# OpenAssistant, from https://huggingface.co/datasets/OpenAssistant/oasst2. This reads the file of nested
# trees, and with --input also the flat messages, in JSON Lines or Parquet.
sources:
  - path: ../data/oasst2/*_ready.trees.jsonl.gz
    name: oasst2
    layout: tree
    branches: best  # or all, for every path from the first message to a last one
    keep: [lang]
output: ../out/oasst2
episodes: {format: chat}
split: {validation: 0.05}
