# Turnmill in Beam YAML. docs/beam.md gives the command that fills in the three variables.
providers:
  - include: "{{ provider }}"
pipeline:
  type: chain
  transforms:
    - type: ReadConversations
      config: {path: "{{ input }}", keep: [topic]}
    - type: MergeSpeakerTurns
    - type: FilterConversations
      config:
        keep: "lambda conversation: conversation['turns'][0]['topic'] != 'orders'"
    - type: AccumulateEpisodes
      config: {split: {validation: 0.1}}
    - type: DedupeEpisodes
    - type: WriteEpisodes
      config: {output: "{{ output }}"}
    - type: PlanBatches
      config: {size: 8}
    - type: MeasureExposure
