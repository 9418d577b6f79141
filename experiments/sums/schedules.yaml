# Figure A: which masks survive which kind of staleness.
base: base.yaml
grid:
  schedule:
    - {label: sync_interval 20, sync_interval: 20}
    - {label: sync_offset 10, sync_interval: 1, sync_offset: 10}
    - {label: offline, sync_interval: 1, offline: true}
  algorithm:
    - reinforce
    - grpo
    - rec-ring-nois
    - rec-oneside-nois
    - {label: rec-oneside-nois wide, name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
    - rec-twoside-nois
    - {label: rec-twoside-nois wide, name: rec-twoside-nois, eps_low: 0.6, eps_high: 2.0}
seeds: [0, 1, 2]
output: runs/sums/schedules
keep_weights: false
