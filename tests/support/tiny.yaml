# Odd sizes, so that no number of ranks divides the tensors, and tied weights.
model:
  config:
    model_type: llama
    hidden_size: 18
    head_dim: 6
    intermediate_size: 37
    num_hidden_layers: 2
    num_attention_heads: 3
    num_key_value_heads: 1
    tie_word_embeddings: true
    initializer_range: 0.1
tokenizer:
  train: {kind: char}
data:
  seq_len: 24
  sources: [{name: text, path: given by each test}]
  validation: {fraction: 0.05}
train: {duration: 8, global_batch_size: 6}
optimizer: {lr: 3e-3}
schedule: {warmup: 2}
checkpoint: {every: 4}
eval: {every: 4, max_tokens: 240}
log: {every: 1}
