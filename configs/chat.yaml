# The example corpus for fine-tuning an assistant: chat messages, with only its own turns to train on.
#   turnmill run configs/chat.yaml
sources:
  - path: ../examples/corpus/support.jsonl
  - path: ../examples/corpus/faq.jsonl
output: ../out/chat
episodes:
  format: chat
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct  # of the model to train; needs pip install '.[tokens]'
  max_tokens: 1024
  pack: tree  # feed each shared start once, in full rows
split: {validation: 0.15}
batches: {size: 2, epochs: 2}  # the size is in rows
