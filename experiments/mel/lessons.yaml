# MEL against itself at weight 0, so that only the MEL term differs.
base: base.yaml
grid:
  model:
    - {label: SmolLM2-135M, value: HuggingFaceTB/SmolLM2-135M-Instruct}
    - {label: SmolLM2-360M, value: HuggingFaceTB/SmolLM2-360M-Instruct}
  mel:
    - {label: MEL, weight: 1, max_tokens: 96, control: true}
    - {label: MEL at weight 0, weight: 0, max_tokens: 96}
seeds: [0, 1, 2]
output: runs/mel/lessons
keep_weights: false
