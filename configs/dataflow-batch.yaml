# The main job on Dataflow. Put in your own project, region and bucket, then:
#   turnmill run configs/dataflow-batch.yaml --dry_run    # build the job graph, and submit nothing
#   turnmill run configs/dataflow-batch.yaml
sources:
  - path: gs://my-bucket/logs
output: gs://my-bucket/dataset
split: {validation: 0.01}
batches: {size: 256}
beam:
  runner: DataflowRunner
  project: my-project
  region: us-central1
  temp_location: gs://my-bucket/tmp
  # Dataflow runs one Python process for each core, and this gives each 4 GB.
  machine_type: n2-standard-4
  num_workers: 10
  max_num_workers: 50
