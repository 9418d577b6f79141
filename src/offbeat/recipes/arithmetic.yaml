# The model works out small sums, such as 34 + 8. Much of what it learns is to answer within 14 tokens.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: arithmetic, eval: arithmetic}
reward: math
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: auto}
rollout: {prompts: 4, group_size: 8, max_tokens: 14}
optim: {lr: 1.0e-5}
eval: {every: 0}
checkpoint: {every: 0}
steps: 12
