# arXiv 2509.24203 on GSM8K, with its fastest learner. It fits one 80 GB GPU.
# Not run at full size. Keys marked "ours" are not the paper's. docs/recipes.md says where the data comes from.
model: Qwen/Qwen2.5-1.5B-Instruct
data: {train: gsm8k/train.jsonl, eval: {gsm8k: gsm8k/test.jsonl}}
reward: math
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: 20}
rollout: {prompts: 96, group_size: 8, max_tokens: 1024, temperature: 1.0}
optim: {lr: 1.0e-6}
steps: 150
