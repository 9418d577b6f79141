# The methods on a real model, with batches so stale that a mask removes over a tenth of the tokens.
base: base.yaml
grid:
  algorithm:
    - reinforce
    - grpo
    - rec-oneside-nois
    - red-weight
    - {label: reinforce centred, name: reinforce, score_centering: 8}
  eval.every: [8]
seeds: [0, 1, 2]
output: runs/reverse/methods
keep_weights: false
