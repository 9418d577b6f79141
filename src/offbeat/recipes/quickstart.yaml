# This is `offbeat demo`. The model learns to say four words backwards, and is scored on words that it never saw.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: reverse, eval: reverse}
reward: exact
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: auto}
rollout: {prompts: 4, group_size: 8, max_tokens: 14}
optim: {lr: 1.0e-5}
eval: {every: 0}
checkpoint: {every: 0}
steps: 15
