# The model calls the function that a row offers, and is right when the name and every argument are.
# The path is BFCL's, with its possible_answer/ beside it. For your own calls, set data.train.
# Granite 4.0 350M gets most of BFCL right before any training, so this takes a model that has it to learn.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: {train: bfcl/BFCL_v4_simple_python.json, holdout: 0.15}
reward: tool_call
rollout: {prompts: 4, group_size: 6, max_tokens: 56, temperature: 0.7}
optim: {lr: 1.0e-5, micro_batch_tokens: 2048}
eval: {every: 0}
log: {kl_share: 0}
checkpoint: {every: 10, keep: 1, best: false}
steps: 12
