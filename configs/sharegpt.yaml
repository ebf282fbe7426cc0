# Any corpus in ShareGPT's shape, with its system prompts, tools and tool calls.
sources:
  - path: ../data/sharegpt/*.json
    name: sharegpt
    layout: turns
    fields: {turns: conversations, speaker: from, text: value}
output: ../out/sharegpt
episodes: {format: chat}
split: {validation: 0.02}
