# The model-written example corpus. `make demo` runs this.
sources:
  - path: ../examples/corpus/support.jsonl
    keep: [topic]
  - path: ../examples/corpus/faq.jsonl
    repeat: 2
  - path: ../examples/corpus/notes.jsonl
output: ../out/demo
split: {validation: 0.15}
batches: {size: 8, epochs: 3}
