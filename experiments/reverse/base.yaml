# The demo's task and rate, with the default mask. The interval and length were fixed on seed 100, which no figure uses.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: reverse, eval: reverse}
reward: exact
schedule: {sync_interval: 16}
rollout: {prompts: 4, group_size: 8, max_tokens: 14}
optim: {lr: 1.0e-5}
eval: {every: 4, limit: 100}
checkpoint: {every: 0}
log: {kl_share: 0}
steps: 32
