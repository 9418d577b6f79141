# On this task about half of the groups hold both right and wrong answers.
data: {train: arithmetic, eval: arithmetic}
algorithm: {name: grpo, normaliser: completions}  # the `mel` preset without its lessons
schedule: {sync_interval: 4}
rollout: {prompts: 4, group_size: 8, max_tokens: 14}
optim: {lr: 1.0e-5}
eval: {every: 0}
checkpoint: {every: 0}
log: {kl_share: 0}
steps: 12
