format_version: 1
model: seeing
trust_remote_code: false
data:
  train: looking/data/train.jsonl
  eval: {}
  mix: {}
  rollouts: null
  holdout: 0.0
  template: null
  prompt_key: null
  answer_key: null
  system_prompt: null
  chat_template_kwargs: {}
  processor_kwargs: null
  rendered: false
reward:
- fn: reward.py:starts_low
  weight: 1.0
  timeout: 300.0
tools: []
environment: null
gym: null
agent: null
correct_at: 1.0
algorithm:
  name: rec-oneside-nois
  advantage: mean
  weight: one
  mask: one-side
  ratio: token
  normaliser: tokens
  eps_low: 0.2
  eps_high: 0.2
  outer_low: 0.6
  outer_high: 2.0
  tau: 1.0
  std: population
  std_eps: 1.0e-06
  drift_coef: 0.0
  likelihood_coef: 0.0
  kl_coef: 0.0
  entropy_coef: 0.0
  refill_tries: 0
  skip_truncated: false
  options: {}
schedule:
  sync_interval: 2
  sync_offset: 0
  offline: false
rollout:
  prompts: 1
  group_size: 2
  max_tokens: 3
  temperature: 1.0
  stop: []
  engine: offbeat
  cache_gib: null
  turn_tokens: null
  max_turns: 8
  tool_timeout: 60.0
  tool_tokens: 1024
  concurrency: 256
optim:
  name: adamw
  lr: 1.0e-05
  warmup_steps: 0
  decay: constant
  weight_decay: 0.01
  grad_clip: 1.0
  micro_batch_tokens: null
  gradient_checkpointing: auto
lora:
  rank: 1
  alpha: 32.0
  targets:
  - all-linear
  base_bits: null
mel: null
eval:
  every: 20
  limit: null
  samples: 1
  temperature: null
  patience: null
  max_tokens: null
checkpoint:
  every: 20
  keep: 2
  best: null
log:
  kl_share: 0.0625
  trackers: []
speed:
  path: auto
  cuda_graphs: false
  varlen_attention: false
device: cpu
dtype: float32
cluster: null
steps: 2
epochs: null
seed: 0
output: looking
# derived: {"optim.lr": null}
