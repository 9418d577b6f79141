# The model writes SQLite queries, and is right when they give the gold's rows. The prompt shows the tables.
# The paths are GeoQuery's. For your own questions, set data.train and reward.database.
# These settings lowered accuracy on GeoQuery on two seeds. docs/results.md has the figures.
model: ibm-granite/granite-4.0-350m
data:
  train: geoquery/train.jsonl
  holdout: 0.1
  template: "Question: {prompt}\nSQL:"
reward: {fn: sql, database: geoquery/geography.sqlite}
rollout: {prompts: 8, group_size: 8, max_tokens: 40}
optim: {lr: 3.0e-6, micro_batch_tokens: 2048}  # at 1e-5 it collapses within ten steps
eval: {every: 0}
log: {kl_share: 0}
checkpoint: {every: 10, keep: 1}
steps: 30
