# A narrow model to tune on one GPU, whose settings carry over to a wide one. docs/tuning.md leads through that.
run:
  dir: runs/starter
model:
  config:
    model_type: qwen3
    hidden_size: 256
    intermediate_size: 704
    num_hidden_layers: 12
    num_attention_heads: 4
    num_key_value_heads: 4
    head_dim: 64
    max_position_embeddings: 1024
  base_width: 256 # Keep this when you set model.width.
  zero_init: ["*.o_proj.weight", "*.down_proj.weight"]
  pad_vocab_to: 128
tokenizer:
  pretrained: openai-community/gpt2
data:
  seq_len: 1024
  sources:
    - {name: web, path: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: auto}
  validation: {fraction: 0.001}
train:
  duration: 700M tokens # This is 20 for each parameter.
  global_batch_size: 128
optimizer:
  name: muon
  normuon: true
  lr: 3e-3
  embedding_lr_ratio: 10
schedule: {name: wsd, warmup: 100, decay: 20%, min_lr_ratio: 0}
checkpoint: {every: 30 min}
eval: {every: 1000, max_tokens: 5M}
