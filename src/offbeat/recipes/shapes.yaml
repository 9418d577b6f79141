# A vision model answers a question about pictures that offbeat draws. It is scored on pictures that it never saw.
model: HuggingFaceTB/SmolVLM-256M-Instruct
data:
  train: shapes
  eval: shapes
  processor_kwargs:  # one small tile for each picture, in place of 17 large ones
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
reward: exact
schedule: {sync_interval: auto}
rollout: {prompts: 8, group_size: 8, max_tokens: 4}
optim: {lr: 2.0e-5}
eval: {every: 10}
checkpoint: {every: 0}
log: {kl_share: 0}
steps: 30
