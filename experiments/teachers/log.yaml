# `lookup` passes once over the log that log.py writes, and samples only to evaluate. Seeds share the log.
base: lookup
grid:
  rollout.prompts: [20]
  epochs: [1]
seeds: [0, 1, 2]
keep_weights: false
