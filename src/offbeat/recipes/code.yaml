# The model writes Python functions, and is right when they pass the row's tests in the sandbox.
# The path is MBPP's. For other problems, set data.train.
model: ibm-granite/granite-4.0-350m
data:
  train: mbpp/train.jsonl
  holdout: 0.1
  template: "Output only Python code, with no comments, docstring or tests.\n{prompt}"
reward: code
rollout: {prompts: 16, group_size: 4, max_tokens: 160, temperature: 0.8, stop: ["\n```\n"]}
optim: {lr: 2.0e-6, micro_batch_tokens: 2048}
eval: {every: 0}
log: {kl_share: 0}
checkpoint: {every: 2, keep: 1}
steps: 5
