# The model calls the functions that a row offers, and is right when every name and argument is.
# The path is BFCL's, with its possible_answer/ beside it. For your own calls, set data.train.
model: ibm-granite/granite-4.0-350m
data: {train: bfcl/BFCL_v4_parallel.json, holdout: 0.2}
reward: tool_call
rollout: {prompts: 16, group_size: 4, max_tokens: 160}
optim: {lr: 2.0e-6, micro_batch_tokens: 2048}
eval: {every: 0}
log: {kl_share: 0}
checkpoint: {every: 2, keep: 1}
steps: 6
