# Figures C and D. Figure B is the same with one seed and 1,500 steps.
base: base.yaml
grid:
  algorithm: [grpo, rec-oneside-nois, red-weight]
seeds: [0, 1, 2]
output: runs/sums/long
keep_weights: false
