sources:
  - name: support
    path: out/calls
    keep: [customer]
    feedback:
      path: out/ratings
      key: request_id            # a field of both the calls and the ratings
      score: thumb
      correction: better_reply
output: out/data
steps:
  - mask: {style: fake, allow: [help@shop.example]}
episodes:
  format: chat
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  max_tokens: 128
  pack: tree
split: {validation: 0.15, by: [customer]}
batches:
  size: 1
  replay: 0.25                   # later, one old row for every four new ones
