# One epoch of BPE tokens for a model of 5.3M parameters, with the optimizer and the schedule of `shakespeare-char`.
model:
  config:
    model_type: qwen3
    hidden_size: 256
    intermediate_size: 688
    num_hidden_layers: 4
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 64
    max_position_embeddings: 128
  compile: false
tokenizer:
  train: {kind: bpe, vocab_size: 4096}
data:
  seq_len: 128
  sources:
    - {name: wikitext, path: wikitext2-valid.txt}
  validation: {fraction: 0.1}
train:
  duration: 1 epoch
  global_batch_size: 8
schedule:
  name: wsd
  warmup: 10
  decay: 70%
  min_lr_ratio: 0
checkpoint:
  every: null
eval:
  every: null
log:
  every: 50
