format_version: 1
model: ibm-granite/granite-4.0-350m
trust_remote_code: false
api: null
data:
  train: data/geoquery/train.jsonl
  eval:
    geoquery: runs/granite/geoquery.jsonl
  mix: {}
  rollouts: null
  min_reward: null
  holdout: 0.0
  template: 'Question: {prompt}

    SQL:'
  prompt_key: null
  answer_key: null
  system_prompt: null
  chat_template_kwargs: {}
  processor_kwargs: null
  rendered: false
  order: shuffled
  version: 2
reward:
- fn: sql
  weight: 1.0
  timeout: 5.0
  concurrency: null
  model: null
  judge: null
  buffer: null
  database: data/geoquery/geography.sqlite
  memory: 2.0
  add_to_prompt: true
tools: []
environment: null
gym: null
agent: null
correct_at: 1.0
on_error: lowest
algorithm:
  name: reinforce
  advantage: mean
  weight: one
  mask: none
  ratio: token
  normaliser: tokens
  eps_low: 0.2
  eps_high: 0.2
  outer_low: 0.6
  outer_high: 2.0
  tau: 1.0
  discount: 0.95
  std: population
  std_eps: 1.0e-06
  drift_coef: 0.0
  likelihood_coef: 0.0
  kl_coef: 0.0
  entropy_coef: 0.0
  score_centering: 0
  refill_tries: 0
  skip_truncated: false
  options: {}
schedule:
  sync_interval: 20
  sync_offset: 0
  offline: false
  max_staleness: 0
  reuse: 1
rollout:
  prompts: 12
  group_size: 6
  max_tokens: 40
  temperature: 1.0
  top_k: null
  top_p: null
  min_p: null
  stop: []
  engine: offbeat
  cache_gib: null
  turn_tokens: null
  max_turns: 8
  tool_timeout: 60.0
  tool_threads: 1
  agent_host: 127.0.0.1
  tool_tokens: 1024
  concurrency: 256
optim:
  name: adamw
  lr: 3.0e-07
  warmup_steps: 0
  decay: constant
  weight_decay: 0.01
  grad_clip: 1.0
  micro_batch_tokens: 2048
  gradient_checkpointing: auto
lora: null
mel: null
teacher: null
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
  every: 0
  keep: 1
  best: null
log:
  kl_share: 0.04
  trackers: []
speed:
  path: auto
  cuda_graphs: true
  varlen_attention: true
  compile: true
device: auto
dtype: float32
cluster: null
steps: 60
epochs: null
seed: 2
output: runs/granite/stale/reinforce_seed2
# derived: {}
