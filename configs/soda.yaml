# SODA, from https://huggingface.co/datasets/allenai/soda. Texts and speakers are two lists side by side.
# The speakers are people's names, so neither side is an assistant and every turn is a target.
sources:
  - path: ../data/soda/train.parquet
    name: soda
    layout: turns
    fields: {id: original_index, turns: dialogue, speaker: speakers}
    keep: [relation]
output: ../out/soda
split: {validation: 0.01}
