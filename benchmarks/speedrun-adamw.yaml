# The model of `shakespeare-speedrun` under AdamW. The settings are the best of a sweep at 307,200 tokens.
extends: shakespeare-speedrun
model:
  config: {initializer_range: 0.13}
train:
  duration: 204800 tokens
optimizer:
  name: adamw
  normuon: false
  muon_momentum: 0.95
  lr: 1.7e-3
  weight_decay: 0.05
  embedding_lr_ratio: 2
  head_lr_ratio: 3
  groups: [{match: "*.[qk]_proj.bias", lr_ratio: 20}]
schedule:
  warmup: 5%
