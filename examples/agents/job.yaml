sources:
  - path: runs.jsonl
    tools: tools.json            # the definitions that the agent was given
    keep: [task]
output: out/data
steps:
  - only: {where: {reward: 1}}   # learn from the runs that succeeded
    name: reward check
  - mask: {style: fake}          # made-up addresses, phones, cards and keys
episodes:
  format: chat
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: tools.jinja
  max_tokens: 768
  pack: tree                     # feed the tools and the system prompt once a row
split: {validation: 0.2, by: [task]}
batches: {size: 1, epochs: 2}
