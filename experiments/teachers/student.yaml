# A fresh student learns from a trained run. quarter.py names that run, and takes the rest of the settings from it.
grid:
  algorithm: [distill]
seeds: [0, 1, 2]
keep_weights: false
