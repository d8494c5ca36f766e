# Continues Llama 3.1 8B on 20B tokens of long documents, at a context of 65,536. It is laid out for 64 H100s.
# The 8 GPUs of a node share each row.
run:
  dir: runs/llama-8b-64k
model:
  pretrained: meta-llama/Llama-3.1-8B
data:
  seq_len: 65536
  isolate_documents: true
  sources:
    - {name: books, path: emozilla/pg19, max_tokens: auto, weight: 0.3}
    - {name: code, path: codeparrot/codeparrot-clean, column: content, max_tokens: auto, weight: 0.3}
    - {name: web, path: HuggingFaceFW/fineweb-edu, config: sample-10BT, max_tokens: auto, weight: 0.4}
  validation: {fraction: 0.001}
train:
  duration: 20B tokens
  global_batch_size: 64 # This is 4M tokens per step.
parallel: {fsdp: true, sequence: 8}
optimizer: {lr: 1e-5, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: cosine, warmup: 10%, min_lr_ratio: 0.1}
checkpoint: {every: 1 h, keep: 3}
eval: {every: 500}
