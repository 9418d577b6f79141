# What learning while a slow tool works saves over on-policy training.
base: base.yaml
grid:
  schedule:
    - {label: on-policy, max_staleness: 0}
    - {label: max_staleness 2, max_staleness: 2}
    - {label: max_staleness 2 reuse 4, max_staleness: 2, reuse: 4}
seeds: [0, 1, 2]
output: runs/slow-tool
keep_weights: false
