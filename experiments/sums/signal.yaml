# What `data.order: signal` saves. An epoch is 16 steps, and the low rate makes learning take several.
base: base.yaml
grid:
  data.train:
    - {label: all easy, value: runs/sums/all-easy.jsonl}
    - {label: half hard, value: runs/sums/half-hard.jsonl}
  data.order: [shuffled, signal]
seeds: [0, 1, 2, 3, 4]
output: runs/sums/signal
keep_weights: false
