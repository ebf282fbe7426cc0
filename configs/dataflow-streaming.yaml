# Dataflow lands Pub/Sub messages as shards, and `watch` commits them. Put in your own names, then:
#   turnmill run configs/dataflow-streaming.yaml --dry_run    # build the job graph, and submit nothing
#   turnmill run configs/dataflow-streaming.yaml              # start the streaming job
#   turnmill watch configs/dataflow-streaming.yaml            # on any one machine that reaches the bucket
sources:
  - path: gs://my-bucket/messages
    pubsub:
      subscription: projects/my-project/subscriptions/chat-logs
output: gs://my-bucket/dataset
split: {validation: 0.01}
batches: {size: 256}
beam:
  runner: DataflowRunner
  project: my-project
  region: us-central1
  temp_location: gs://my-bucket/tmp
  enable_streaming_engine: true
  max_num_workers: 4
