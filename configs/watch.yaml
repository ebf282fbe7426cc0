# Grow a dataset from a folder. Start it, and then copy files in:
#   turnmill watch configs/watch.yaml
#   mkdir -p out/incoming && cp examples/corpus/support.jsonl out/incoming/
sources:
  - path: ../out/incoming
output: ../out/watched
split: {validation: 0.1}
batches: {size: 8}
