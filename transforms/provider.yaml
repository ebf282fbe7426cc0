# Turnmill's transforms for Beam YAML. Include this file under `providers`: see docs/beam.md.
- type: python
  config: {}
  transforms:
    ReadConversations: turnmill.transforms.ReadConversations
    ApplySteps: turnmill.transforms.ApplySteps
    Mask: turnmill.transforms.Mask
    Replace: turnmill.transforms.Replace
    Drop: turnmill.transforms.Drop
    Only: turnmill.transforms.Only
    NoLoss: turnmill.transforms.NoLoss
    SystemPrompt: turnmill.transforms.SystemPrompt
    MapConversations: turnmill.transforms.MapConversations
    MergeSpeakerTurns: turnmill.transforms.MergeSpeakerTurns
    FilterConversations: turnmill.transforms.FilterConversations
    AccumulateEpisodes: turnmill.transforms.AccumulateEpisodes
    FilterEpisodes: turnmill.transforms.FilterEpisodes
    DedupeEpisodes: turnmill.transforms.DedupeEpisodes
    WriteEpisodes: turnmill.transforms.WriteEpisodes
    OpenDataset: turnmill.transforms.OpenDataset
    PlanBatches: turnmill.transforms.PlanBatches
    MeasureExposure: turnmill.transforms.MeasureExposure
