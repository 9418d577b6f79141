format_version: 1
base: run/config.yaml
grid:
  algorithm: [grpo, {label: wide, name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}]
  optim.lr: [{label: slow, value: 1e-4}, 1e-3]
seeds: [0, 1]
output: sweep
keep_weights: false
