# The model guesses a number from higher-or-lower hints. The game supplies the prompts and the rewards.
model: HuggingFaceTB/SmolLM2-135M-Instruct
gym: guess.py:make
data: {system_prompt: 'Reply with one guess and nothing else, in this form: \boxed{5}'}
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: auto}
rollout: {prompts: 4, group_size: 8, max_tokens: 256, turn_tokens: 16, max_turns: 4}
optim: {lr: 1.0e-5}
eval: {every: 0, limit: 50, samples: 2}
checkpoint: {every: 0}
steps: 12
