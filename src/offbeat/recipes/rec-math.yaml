# arXiv 2509.24203 on MATH, for eight 80 GB GPUs.
# Not run at full size. Keys marked "ours" are not the paper's. docs/recipes.md says where the data comes from.
model: meta-llama/Llama-3.1-8B-Instruct  # ours: the chat model, since the base one has no chat template
data: {train: math/train.jsonl, eval: {math500: math500/test.jsonl}}
reward: math
algorithm: red-weight
schedule: {sync_interval: 20}
rollout:
  prompts: 16
  temperature: 1.0
  group_size: 8  # ours
  max_tokens: 2048  # ours
optim:
  lr: 6.0e-8
  micro_batch_tokens: 8192  # ours: few, long passes, since each gathers the whole model
  gradient_checkpointing: true  # ours
cluster: {address: local, samplers: 4, learners: 4}  # ours
steps: 500
