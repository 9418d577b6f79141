# The model writes SQLite queries, and is right when they give the gold's rows. The prompt shows the tables.
# The paths are GeoQuery's. For your own questions, set data.train and reward.database.
model: ibm-granite/granite-4.0-350m
data:
  train: geoquery/train.jsonl
  holdout: 0.1
  template: "Question: {prompt}\nSQL:"
reward: {fn: sql, database: geoquery/geography.sqlite}
# About one group in four has a signal. With 8 prompts, one or two questions decide each update, and accuracy falls.
rollout: {prompts: 32, group_size: 6, max_tokens: 40}
optim: {lr: 2.0e-6, micro_batch_tokens: 2048}
eval: {every: 0}
log: {kl_share: 0}
checkpoint: {every: 4, keep: 1}
steps: 16
