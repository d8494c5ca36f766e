# Reaches the loss of nanoGPT's CPU recipe in a fifteenth of its tokens. docs/performance.md has the figures.
# The text is data/tinyshakespeare/input.txt in github.com/karpathy/char-rnn.
run:
  dir: runs/shakespeare-speedrun
model:
  config:
    model_type: qwen3
    hidden_size: 128
    intermediate_size: 340
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 32
    max_position_embeddings: 128
    attention_bias: true
    rope_parameters: {rope_type: default, rope_theta: 20.0}
    initializer_range: 0.06
  zero_init: ["*.o_proj.weight", "*.down_proj.weight", lm_head.weight]
tokenizer:
  train: {kind: char}
data:
  seq_len: 64
  sources:
    - {name: shakespeare, path: tinyshakespeare.txt}
  validation: {fraction: 0.1}
train:
  duration: 102400 tokens
  global_batch_size: 4
optimizer:
  name: muon
  normuon: true
  lr: 5.5e-3
  muon_momentum: 0.9
  betas: [0.8, 0.99]
  weight_decay: 0.2
  embedding_lr_ratio: 3
  norm_lr_ratio: 2
  groups: # With RoPE, these biases let a head attend by distance alone, which spelling needs early.
    - {match: "*.[qk]_proj.bias", lr_ratio: 15}
schedule:
  name: wsd
  warmup: 3
  decay: 90%
  min_lr_ratio: 0
checkpoint:
  every: null
eval:
  every: null
  prompts: ["ROMEO:"]
  generation: {max_new_tokens: 58, do_sample: true, temperature: 0.8}
log:
  every: 50
