# Scales llama-7b down for one 24 GB GPU: it trains 341M parameters on 7B tokens of the same mixture.
run:
  dir: runs/llama-1gpu
model:
  config:
    model_type: llama
    hidden_size: 1024
    intermediate_size: 2816
    num_hidden_layers: 24
    num_attention_heads: 16
    max_position_embeddings: 2048
    rms_norm_eps: 1e-5
    tie_word_embeddings: true
tokenizer:
  pretrained: huggyllama/llama-7b
data:
  seq_len: 2048
  sources:
    - {name: web, path: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: auto, weight: 0.8}
    - {name: code, path: codeparrot/codeparrot-clean, column: content, max_tokens: auto, weight: 0.1}
    - {name: math, path: open-web-math/open-web-math, max_tokens: auto, weight: 0.06}
    - {name: wikipedia, path: wikimedia/wikipedia, config: 20231101.en, max_tokens: auto, weight: 0.04}
  validation: {fraction: 0.002}
train:
  duration: 7B tokens
  global_batch_size: 256 # This is 0.5M tokens per step.
optimizer:
  implementation: auto # Without ZeRO this is torch's fused AdamW.
  lr: 1e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule: {name: cosine, warmup: 5%, min_lr_ratio: 0.1}
checkpoint: {every: 30 min, keep: 3}
eval:
  every: 500
  max_tokens: 2M
  prompts: ["The capital of France is", "def fibonacci(n):"]
  generation: {max_new_tokens: 64, do_sample: true, temperature: 0.8}
