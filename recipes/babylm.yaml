# Trains a fresh GPT-2 on a BabyLM corpus (https://babylm.github.io), with the exports that its evaluation expects.
# The defaults are for the Strict-Small track. For Strict, add: data.sources.0.path=data/babylm/train_100M/*.train
run:
  dir: runs/babylm
model:
  config: # Without a vocab_size, the embedding's size and the special ids come from the tokenizer.
    model_type: gpt2
    n_embd: 768
    n_layer: 12
    n_head: 12
    n_positions: 1024
  trust_remote_code: false # Set this to true for an architecture that brings its own code.
tokenizer:
  pretrained: ./data/babylm/tokenizer # If you have none, add: tokenizer.train={vocab_size: 16384}
data:
  seq_len: 512
  sources:
    - {name: babylm, path: data/babylm/train_10M/*.train}
  validation: # These files are separate from the corpus, so that every word of the budget is trained on.
    sources:
      - {name: dev, path: data/babylm/dev/*.dev}
train:
  duration: 10 epochs
  global_batch_size: 32
optimizer: {lr: 5e-4, weight_decay: 0.1}
schedule: {name: cosine, warmup: 2%}
checkpoint:
  every: 1 epoch
  keep: null # Each milestone saves a checkpoint too, so rotation would delete those of the early epochs.
  milestones: babylm # This writes exports/chck_1M, chck_2M and so on, by the number of words seen.
eval:
  every: 1 epoch
  max_tokens: 2M
log:
  every: 50
