# The other thing that "MEL" can mean: maximum-entropy learning.
base: base.yaml
grid:
  model:
    - {label: SmolLM2-135M, value: HuggingFaceTB/SmolLM2-135M-Instruct}
    - {label: SmolLM2-360M, value: HuggingFaceTB/SmolLM2-360M-Instruct}
  algorithm.entropy_coef: [{label: entropy bonus, value: 0.01}]
seeds: [0, 1, 2]
output: runs/mel/entropy
keep_weights: false
