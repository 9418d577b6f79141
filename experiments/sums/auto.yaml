# Does `sync_interval: auto` find a good interval at any rate? Its bound was chosen by bound.py, on other seeds.
base: base.yaml
grid:
  optim.lr: [3.3e-5, 1.0e-4, 3.0e-4]
  schedule.sync_interval: [1, 5, 20, 100, auto]
  eval.every: [50]
  log.kl_share: [0]
seeds: [0, 1, 2, 3, 4]
output: runs/sums/auto
keep_weights: false
