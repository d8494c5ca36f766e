# Trains a fresh Llama with 70.6B parameters on 1.4T tokens. It is laid out for 512 H100s in nodes of 8.
# See first whether the nodes can take it: pretrain submit llama-70b --nodes 64 --gpus-per-node 8 --doctor
run:
  dir: runs/llama-70b
model:
  config:
    model_type: llama
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
    max_position_embeddings: 8192
    rope_theta: 500000.0
    rms_norm_eps: 1e-5
    initializer_range: 0.01
tokenizer:
  pretrained: meta-llama/Llama-3.1-8B
data:
  seq_len: 8192
  sources:
    - {name: web, path: HuggingFaceFW/fineweb-edu, max_tokens: auto, weight: 0.85}
    - {name: code, path: codeparrot/codeparrot-clean, column: content, max_tokens: auto, weight: 0.1}
    - {name: math, path: open-web-math/open-web-math, max_tokens: auto, weight: 0.03}
    - {name: wikipedia, path: wikimedia/wikipedia, config: 20231101.en, max_tokens: auto, weight: 0.02}
  validation: {fraction: 0.001}
train:
  duration: 1.4T tokens
  global_batch_size: 512 # This is 4M tokens per step.
  z_loss: 1e-4
parallel: {fsdp: true, replicate: 2, tensor: 2}
optimizer: {lr: 1.5e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: wsd, warmup: 2000, min_lr_ratio: 0.1}
stability:
  rollback: {}
checkpoint: {every: 30 min, keep: 3, export_every: 100B tokens}
eval: {every: 2000}
