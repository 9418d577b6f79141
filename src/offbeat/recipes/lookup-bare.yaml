# This is `lookup` without the worked exchange, so the model earns no reward until `algorithm=sft` has warmed it up.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: {path: lookup, name: bare}, eval: {path: lookup, name: bare}}
tools: [lookup.py:lookup]
reward: math
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: auto}
rollout: {prompts: 4, group_size: 8, max_tokens: 80, max_turns: 2}
optim: {lr: 1.0e-5}
eval: {every: 0, samples: 2}
checkpoint: {every: 0}
steps: 20
