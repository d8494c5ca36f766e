# Continues GPT-2's training on chats that are plain text in one column.
# docs/models.md shows how to run it on your own module.
run:
  dir: runs/gpt2-chat
model:
  pretrained: openai-community/gpt2
  compile: true
data:
  seq_len: 1024
  sources:
    - {name: chats, path: timdettmers/openassistant-guanaco, column: text}
  validation: {fraction: 0.05}
train:
  duration: 3 epochs
  global_batch_size: 32
  micro_batch_size: 4 # On one GPU, each step accumulates 8 micro-batches.
  precision: bf16
optimizer: {lr: 1e-4, weight_decay: 0.01}
schedule: {name: cosine, warmup: 5%}
checkpoint:
  every: 100
  export_every: 100 # Each export is a Hugging Face folder in exports/.
eval:
  every: 50
  at_start: true
  prompts: ["### Human: Why is the sky blue?### Assistant:"]
  generation: {max_new_tokens: 64, do_sample: true, top_p: 0.9}
