# The model of `shakespeare-speedrun` under AdamW, with three times the tokens.
extends: shakespeare-speedrun
train:
  duration: 307200 tokens
optimizer:
  name: adamw
  normuon: false
  muon_momentum: 0.95
  lr: 1.4e-3
  betas: [0.9, 0.99]
schedule:
  warmup: 10%
eval:
  prompts: []
