# The laptop study's comparison, on a real model and real data: `grpo` against the two methods that did best there.
# The prompt, temperature and rate were fixed with `grpo` on MAWPS alone, and on seed 99, which no figure uses.
base:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: runs/word-problems/data/mawps.jsonl
    eval:
      svamp: runs/word-problems/data/svamp.jsonl
      asdiv: runs/word-problems/data/asdiv.jsonl
      math500: runs/word-problems/data/math500.jsonl
  schedule: {sync_interval: 20}
  rollout: {prompts: 4, group_size: 8, max_tokens: 20, temperature: 0.8}
  optim: {lr: 3.0e-6}
  eval: {every: 100, limit: 500}
  checkpoint: {keep: 1}
  steps: 200
grid:
  algorithm: [grpo, rec-oneside-nois, opmd]
output: runs/word-problems/runs
keep_weights: false
