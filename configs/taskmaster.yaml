# Taskmaster 1 to 4, from https://github.com/google-research-datasets/Taskmaster.
# For another of them: turnmill run configs/taskmaster.yaml --input 'Taskmaster/TM-2-2020/data/*.json'
sources:
  - path: ../data/Taskmaster/TM-4-2024/data/*.json
    name: taskmaster
    layout: turns
    fields: {id: conversation_id, turns: utterances, speaker: speaker, text: text}
output: ../out/taskmaster
