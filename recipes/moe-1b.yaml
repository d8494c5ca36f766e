# Trains a small fresh mixture of 64 experts, in the style of GLM-4.5, on 10B tokens and one node of 8 GPUs.
# The routers' biases balance the experts, and one more layer predicts the token after the next.
run:
  dir: runs/moe-1b
model:
  config:
    model_type: glm4_moe
    hidden_size: 1024
    intermediate_size: 2816
    num_hidden_layers: 12
    first_k_dense_replace: 1
    num_attention_heads: 16
    num_key_value_heads: 4
    head_dim: 64
    use_qk_norm: true
    n_routed_experts: 64
    n_shared_experts: 1
    num_experts_per_tok: 6
    moe_intermediate_size: 512
    routed_scaling_factor: 2.5
    num_nextn_predict_layers: 1
    max_position_embeddings: 2048
  pad_vocab_to: 128
tokenizer:
  pretrained: openai-community/gpt2
data:
  seq_len: 2048
  sources:
    - {name: web, path: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: auto}
  validation: {fraction: 0.001}
train:
  duration: 10B tokens
  global_batch_size: 256 # This is 0.5M tokens per step.
optimizer: {name: muon, lr: 1e-3}
schedule: {name: wsd, warmup: 500, min_lr_ratio: 0}
checkpoint: {every: 30 min}
eval: {every: 1000, max_tokens: 5M}
