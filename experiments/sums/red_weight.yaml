# Why `red-weight` falls back in figures B to D. Each line changes one thing, and runs as long as figure C.
base: base.yaml
grid:
  algorithm:
    - {label: red-weight, name: red-weight}
    - {label: tau 0.5, name: red-weight, tau: 0.5}
    - {label: tau 4, name: red-weight, tau: 4}
    - {label: centred, name: red-weight, score_centering: 8}
    - {label: reinforce, name: reinforce}
    - {label: rec-oneside-nois, name: rec-oneside-nois}
seeds: [0, 1, 2]
output: runs/sums/red-weight
keep_weights: false
