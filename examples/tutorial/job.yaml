sources:
  - path: logs
    keep: [customer]       # to split by, and to remove by later
output: out/data
steps: [mask]              # hide e-mail addresses, phones, cards and keys
protect:                   # keep the evaluation out of training
  - {path: eval.jsonl, fields: {text: question}}
episodes:
  format: chat             # train on the assistant's turns
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  max_tokens: 256
  pack: tree               # feed each shared start once
split: {validation: 0.2, by: [customer]}
batches: {size: 1, epochs: 2}
