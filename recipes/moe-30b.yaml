# Trains a fresh mixture of 128 experts, in the shape of Qwen3-30B-A3B, on 600B tokens. It is laid out for 64 H100s.
# The 8 GPUs of a node share each layer's experts.
run:
  dir: runs/moe-30b
model:
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    num_experts: 128
    num_experts_per_tok: 8
    moe_intermediate_size: 768
    norm_topk_prob: true
    router_aux_loss_coef: 0.001 # As in Qwen3's published config.
    max_position_embeddings: 4096
tokenizer:
  pretrained: Qwen/Qwen3-30B-A3B-Base
data:
  seq_len: 4096
  sources:
    - {name: web, path: HuggingFaceFW/fineweb-edu, max_tokens: auto, weight: 0.85}
    - {name: code, path: codeparrot/codeparrot-clean, column: content, max_tokens: auto, weight: 0.1}
    - {name: math, path: open-web-math/open-web-math, max_tokens: auto, weight: 0.03}
    - {name: wikipedia, path: wikimedia/wikipedia, config: 20231101.en, max_tokens: auto, weight: 0.02}
  validation: {fraction: 0.001}
train:
  duration: 600B tokens
  global_batch_size: 1024 # This is 4M tokens per step.
  z_loss: 1e-4
parallel: {expert: 8}
optimizer: {lr: 3e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: wsd, warmup: 2000, min_lr_ratio: 0.1}
checkpoint: {every: 1 h, keep: 3}
eval: {every: 1000}
