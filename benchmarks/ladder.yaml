# The recipe `starter` at a size for a CPU, on the bytes of Python's standard library.
extends: starter
run:
  dir: runs/ladder
model:
  config:
    hidden_size: 32
    intermediate_size: 88
    num_hidden_layers: 2
    num_attention_heads: 2
    num_key_value_heads: 2
    head_dim: 16
  base_width: 32
  pad_vocab_to: 1
  compile: false
tokenizer:
  pretrained: null
  train: {kind: bpe, vocab_size: 260}
data:
  seq_len: 64
  sources: [{name: code, path: "stdlib://*.py"}]
  validation: {fraction: 0.05}
train:
  global_batch_size: 16
optimizer:
  lr: 1e-2
  embedding_lr_ratio: 2
schedule:
  warmup: 20
eval:
  every: null
  max_tokens: 200k
log:
  every: 200
