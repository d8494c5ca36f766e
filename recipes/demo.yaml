# Trains a small Llama on the source of this machine's Python standard library. Nothing is downloaded.
run:
  dir: runs/demo
model:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 4
    num_attention_heads: 4
    tie_word_embeddings: true
tokenizer:
  train: {kind: bpe, vocab_size: 2048}
data:
  seq_len: 128
  sources:
    - {name: text, path: "stdlib://*.py"}
train:
  duration: 400
  global_batch_size: 12
optimizer:
  lr: 3e-3
schedule:
  warmup: 10%
checkpoint:
  every: 200
eval:
  every: 200
  at_start: true
  max_tokens: 30k
  prompts: ["def main():", "class Parser:"]
  generation: {max_new_tokens: 48, do_sample: true, temperature: 0.7}
log:
  every: 20
