format_version: 1
model: model
trust_remote_code: false
api: null
data:
  train: train.jsonl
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
  order: signal
  version: 2
reward: []
tools: []
environment: null
gym: game.py:Game
agent: null
correct_at: 2.0
on_error: lowest
algorithm:
  name: trl-async
  advantage: standardised
  weight: ratio
  mask: two-side
  ratio: token
  normaliser: tokens
  eps_low: 0.5
  eps_high: 4.0
  outer_low: 0.6
  outer_high: 2.0
  tau: 1.0
  std: population
  std_eps: 1.0e-08
  drift_coef: 0.0
  likelihood_coef: 0.0
  kl_coef: 0.0
  entropy_coef: 0.0
  score_centering: 2
  refill_tries: 0
  skip_truncated: false
  options: {}
schedule:
  sync_interval: 2
  sync_offset: 0
  offline: false
rollout:
  prompts: 2
  group_size: 3
  max_tokens: 60
  temperature: 1.0
  top_k: 8
  top_p: null
  min_p: null
  stop: []
  engine: offbeat
  cache_gib: null
  turn_tokens: 3
  max_turns: 8
  tool_timeout: 60.0
  tool_threads: 1
  tool_tokens: 1024
  concurrency: 256
optim:
  name: adamw
  lr: 0.001
  warmup_steps: 0
  decay: constant
  weight_decay: 0.01
  grad_clip: 1.0
  micro_batch_tokens: null
  gradient_checkpointing: auto
lora: null
mel:
  pairs: 1
  weight: 1.0
  max_tokens: 4
  prompts: null
  drop_leaks: false
  analyst: null
  control: false
eval:
  every: 20
  limit: null
  samples: 1
  temperature: null
  top_k: null
  top_p: null
  min_p: null
  patience: null
  max_tokens: null
checkpoint:
  every: 20
  keep: 2
  best: auto
log:
  kl_share: 0.0625
  trackers: []
speed:
  path: auto
  cuda_graphs: true
  varlen_attention: true
device: cpu
dtype: float32
cluster: null
steps: 6
epochs: null
seed: 0
output: studying
# derived: {"reward": null}
