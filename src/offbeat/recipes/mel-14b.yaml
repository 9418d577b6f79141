# arXiv 2602.10224 at 14B, for eight 80 GB GPUs.
# Not run at full size. Keys marked "ours" are not the paper's. docs/recipes.md says where the data comes from.
model: Qwen/Qwen3-14B-Base
data:
  train: dapo_math_17k/train.parquet
  eval:
    aime24: aime24/test.jsonl
    aime25: aime25/test.parquet
    amc23: amc23/test.jsonl
    math500: math500/test.jsonl
    olympiadbench: olympiadbench/test.jsonl
reward: math
algorithm: mel
mel: {weight: 1.0}
rollout:
  prompts: 128
  group_size: 8
  temperature: 1.0
  max_tokens: 4096  # ours
optim:
  lr: 1.0e-6
  micro_batch_tokens: 8192  # ours: few, long passes, since each gathers the whole model
  gradient_checkpointing: true  # ours
eval: {samples: 8, temperature: 0.6}
log: {kl_share: 0}  # ours: no room for a copy of the reference model
cluster: {address: local, samplers: 1, learners: 7}  # ours
steps: 120
