# Turnmill's transforms for Beam YAML. Include this file under `providers`: see docs/beam.md.
- type: python
  config: {}
  transforms:
    ReadConversations: turnmill.transforms.ReadConversations
    MergeSpeakerTurns: turnmill.transforms.MergeSpeakerTurns
    FilterConversations: turnmill.transforms.FilterConversations
    AccumulateEpisodes: turnmill.transforms.AccumulateEpisodes
    FilterEpisodes: turnmill.transforms.FilterEpisodes
    DedupeEpisodes: turnmill.transforms.DedupeEpisodes
    WriteEpisodes: turnmill.transforms.WriteEpisodes
    PlanBatches: turnmill.transforms.PlanBatches
    MeasureExposure: turnmill.transforms.MeasureExposure
