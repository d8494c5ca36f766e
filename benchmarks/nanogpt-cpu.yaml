# nanoGPT's published recipe for a CPU, which reaches a validation loss of 1.88 on the characters of Shakespeare.
model:
  config:
    model_type: gpt2
    n_layer: 4
    n_head: 4
    n_embd: 128
    n_positions: 64
    activation_function: gelu
    embd_pdrop: 0
    attn_pdrop: 0
    resid_pdrop: 0
tokenizer:
  train: {kind: char}
data:
  seq_len: 64
  sources:
    - {name: shakespeare, path: tinyshakespeare.txt}
  validation: {fraction: 0.1}
train: {duration: 2000, global_batch_size: 12}
optimizer: {lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
schedule: {name: cosine, warmup: 100, min_lr_ratio: 0.1}
checkpoint: {every: null}
eval: {every: null}
log: {every: 50}
