# The laptop study's comparison, on a real model and real data.
base:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: runs/word-problems/data/mawps.jsonl
    eval:
      svamp: runs/word-problems/data/svamp.jsonl
      asdiv: runs/word-problems/data/asdiv.jsonl
      math500: runs/word-problems/data/math500.jsonl
  schedule: {sync_interval: 20}
  rollout: {prompts: 4, group_size: 8, max_tokens: 64}
  optim: {lr: 3.0e-6}
  eval: {every: 40, limit: 200}
  steps: 80
grid:
  algorithm: [grpo, rec-oneside-nois, red-weight]
output: runs/word-problems/runs
keep_weights: false
