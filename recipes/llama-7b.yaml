# Trains a fresh Llama with 6.7B parameters on 140B tokens of web text, code, mathematics and Wikipedia.
# It is meant for 8 GPUs or more. Tokenize first, since that needs no GPU: pretrain prepare llama-7b
run:
  dir: runs/llama-7b
model:
  config:
    model_type: llama
    hidden_size: 4096
    intermediate_size: 11008
    num_hidden_layers: 32
    num_attention_heads: 32
    max_position_embeddings: 2048
    rms_norm_eps: 1e-5
tokenizer:
  pretrained: huggyllama/llama-7b
data:
  seq_len: 2048
  sources:
    - {name: web, path: HuggingFaceFW/fineweb-edu, config: sample-100BT, max_tokens: auto, weight: 0.8}
    - {name: code, path: codeparrot/codeparrot-clean, column: content, max_tokens: auto, weight: 0.1}
    - {name: math, path: open-web-math/open-web-math, max_tokens: auto, weight: 0.06}
    - {name: wikipedia, path: wikimedia/wikipedia, config: 20231101.en, max_tokens: auto, weight: 0.04}
  validation: {fraction: 0.001}
train:
  duration: 140B tokens
  global_batch_size: 2048 # This is 4M tokens per step.
  deepspeed: zero3
optimizer:
  implementation: auto # On CUDA this is DeepSpeed's FusedAdam.
  lr: 3e-4
  betas: [0.9, 0.95]
  weight_decay: 0.1
schedule: {name: cosine, warmup: 5%, min_lr_ratio: 0.1}
checkpoint: {every: 1 h, keep: 3}
eval:
  every: 500
  prompts: ["The capital of France is", "def fibonacci(n):"]
  generation: {max_new_tokens: 64, do_sample: true, temperature: 0.8}
