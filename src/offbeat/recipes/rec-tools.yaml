# arXiv 2509.24203 on tool calls, for eight 80 GB GPUs.
# Not run at full size. Keys marked "ours" are not the paper's. docs/recipes.md says where the data comes from.
model: meta-llama/Llama-3.2-3B-Instruct
data: {train: toolrl/rlla_sft.json, eval: {toolrl: toolrl/test.parquet}}  # ours: the paper uses ToolACE
reward: tool_call  # ours
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: 20}
rollout: {prompts: 96, group_size: 8, max_tokens: 1024, temperature: 1.0}  # ours: the sizes of its GSM8K runs
optim:
  lr: 1.0e-6
  micro_batch_tokens: 8192  # ours: few, long passes, since each gathers the whole model
  gradient_checkpointing: true  # ours
cluster: {address: local, samplers: 4, learners: 4}  # ours
steps: 150  # ours
