# The task, the model's pre-training and this learning rate were fixed on seed 100, which no figure uses.
model: runs/sums/model
data: {train: runs/sums/train.jsonl, eval: {sums: runs/sums/eval.jsonl}}
reward: experiments/sums/reward.py:last_number
schedule: {sync_interval: 20}
rollout: {prompts: 16, group_size: 8, max_tokens: 14}
optim: {lr: 1.0e-4}
eval: {every: 10}
checkpoint: {every: 0}
device: cpu
dtype: float32
steps: 150
