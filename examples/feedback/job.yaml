sources:
  - path: logs.jsonl
    feedback:
      path: ratings.csv
      key: request_id
      score: rating
      correction: edited
output: out
episodes: {format: chat}
batches: {size: 2}
