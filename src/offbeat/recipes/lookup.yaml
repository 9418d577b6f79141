# The model must call a tool for a person's code, and repeat what it returns. It is scored on names that it never saw.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: lookup, eval: lookup}
tools: [lookup.py:lookup]
reward: math
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
schedule: {sync_interval: auto}
rollout: {prompts: 4, group_size: 8, max_tokens: 80, max_turns: 2, cache_gib: 0.75}
optim: {lr: 1.0e-5, micro_batch_tokens: 440}  # about a group a pass, which spares a small machine's memory
eval: {every: 0, samples: 2}
checkpoint: {every: 0}
steps: 20
