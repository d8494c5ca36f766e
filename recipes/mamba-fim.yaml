# Trains Mamba to fill in the middle of Python code, on the Lance datasets that examples/lance_tokens.py writes.
# On a GPU, install mamba-ssm and causal-conv1d for their kernels.
run:
  dir: runs/mamba-fim
model:
  pretrained: state-spaces/mamba-790m-hf
  pad_vocab_to: 64 # The vocabulary is padded after the four sentinels are added.
data:
  seq_len: 384
  sources:
    - {name: python, path: data/python/train.lance}
  validation:
    sources:
      - {name: held_out, path: data/python/validation.lance}
  fim: {rate: 0.9, spm_rate: 0.5, evaluate: middles}
train:
  duration: 7 epochs
  global_batch_size: 64
optimizer: {lr: 1e-4, weight_decay: 0.1}
schedule: # The cycles last 1, 2 and 4 epochs, so the run ends near the floor.
  name: cosine_restarts
  warmup: 0.5%
  first_period: 1 epoch
  period_multiplier: 2
  min_lr_ratio: 0.01
checkpoint: {every: 1000}
eval:
  every: 1 epoch
  at_start: true
  max_tokens: 1M
  prompts: ["<fim_prefix>def mean(values):\n<fim_suffix>\n    return total / len(values)\n<fim_middle>"]
log:
  wandb: null # To track the run, set this to, for example, {project: mamba-fim, watch: 100, env_file: .env}
