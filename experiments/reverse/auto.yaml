# What `sync_interval: auto` saves over on-policy training, with the default method.
base: base.yaml
grid:
  schedule.sync_interval: [1, auto]
  steps: [20]
seeds: [0, 1, 2]
output: runs/reverse/auto
keep_weights: false
