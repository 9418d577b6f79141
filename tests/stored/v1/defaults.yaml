format_version: 1
model: null
trust_remote_code: false
data:
  train: null
  eval: {}
  rollouts: null
  holdout: 0.0
  template: null
  prompt_key: null
  answer_key: null
  system_prompt: null
  chat_template_kwargs: {}
reward:
- {fn: math, weight: 1.0, timeout: 300.0}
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
schedule: {sync_interval: 1, sync_offset: 0, offline: false}
rollout:
  prompts: 8
  group_size: 8
  max_tokens: 512
  temperature: 1.0
  stop: []
  engine: offbeat
  cache_gib: null
optim: {lr: 1.0e-06, warmup_steps: 0, decay: constant, weight_decay: 0.01, grad_clip: 1.0, micro_batch_tokens: null,
  gradient_checkpointing: auto}
lora:
  rank: 16
  alpha: 32.0
  targets: [all-linear]
mel: {pairs: 1, weight: 1.0, max_tokens: 1024, prompts: null, drop_leaks: false, analyst: null, control: false}
eval: {every: 20, limit: null, samples: 1, temperature: null, max_tokens: null}
checkpoint: {every: 20, keep: 2}
log:
  kl_share: 0.0625
  trackers: []
speed: {path: auto, cuda_graphs: false, varlen_attention: false}
device: auto
dtype: auto
cluster: {address: local, samplers: 1, learners: 1, cpus: null}
steps: 100
seed: 0
output: null
