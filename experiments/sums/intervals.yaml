# Beyond the papers: what staleness costs in accuracy, and what it saves in time.
base: base.yaml
grid:
  schedule.sync_interval: [1, 5, 20, 100]
  algorithm:
    - grpo
    - rec-ring-nois
    - rec-oneside-nois
    - {label: rec-oneside-nois wide, name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
    - red-weight
    - red-drop
    - opmd
    - asymre
seeds: [0, 1, 2]
output: runs/sums/intervals
keep_weights: false
