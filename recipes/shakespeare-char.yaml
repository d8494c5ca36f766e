# Trains a character-level model on Shakespeare. docs/performance.md compares it with nanoGPT's CPU recipe.
# The text is data/tinyshakespeare/input.txt in github.com/karpathy/char-rnn.
run:
  dir: runs/shakespeare-char
model:
  config:
    model_type: qwen3
    hidden_size: 128
    intermediate_size: 344
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 32
    max_position_embeddings: 128
tokenizer:
  train: {kind: char}
data:
  seq_len: 64
  sources:
    - {name: shakespeare, path: tinyshakespeare.txt}
  validation: {fraction: 0.1}
train:
  duration: 307200 tokens
  global_batch_size: 12
optimizer:
  name: muon
  lr: 5e-3
  muon_momentum: 0.9
schedule:
  name: wsd
  warmup: 10
  decay: 70%
  min_lr_ratio: 0
checkpoint:
  every: null
eval:
  every: null
  prompts: ["ROMEO:"]
  generation: {max_new_tokens: 58, do_sample: true, temperature: 0.8}
log:
  every: 50
