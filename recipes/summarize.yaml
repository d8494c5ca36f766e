# Fine-tunes Llama 3.2 to summarize news. Only the summary and its end token are targets.
# The model is gated: accept its terms on the hub, and run `hf auth login`.
# To train LoRA adapters instead of all the weights, add: model.lora={} optimizer.lr=2e-4
run:
  dir: runs/summarize
model:
  pretrained: meta-llama/Llama-3.2-3B
data:
  seq_len: 2048 # A longer example loses the end of its article.
  sources:
    - name: news
      path: abisee/cnn_dailymail
      config: "3.0.0"
      limit: 5000
      prompt: article
      completion: highlights
      template: "Summarize this article.\n\n{prompt}\n\nSummary:\n{completion}"
      truncate_prompt: end
  validation: {fraction: 0.1}
train:
  duration: 3 epochs
  global_batch_size: 16
  deepspeed: zero3
optimizer: {lr: 2e-5, weight_decay: 0.01}
schedule: {name: cosine, warmup: 3%}
checkpoint:
  every: 50
  keep: 10 # Each checkpoint takes 39 GB, including Adam's moments.
eval:
  every: 1 epoch
  at_start: true
