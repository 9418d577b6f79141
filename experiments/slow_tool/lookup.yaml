# The `lookup` recipe, with a tool that takes 2 s a call and four calls at a time.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: lookup, eval: lookup}
tools: [experiments/slow_tool/lookup.py:lookup]
reward: math
algorithm: {name: rec-oneside-nois, eps_low: 0.6, eps_high: 2.0}
rollout: {prompts: 4, group_size: 8, max_tokens: 80, max_turns: 2, cache_gib: 0.75, tool_threads: 4}
optim: {lr: 1.0e-5, micro_batch_tokens: 440}
eval: {every: 1, limit: 32, samples: 2}
log: {kl_share: 0}
steps: 30
