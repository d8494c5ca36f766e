# A model of one layer learns from the demo's. Run `pretrain run demo` first.
extends: demo
run: {dir: runs/distilled}
model:
  config: {num_hidden_layers: 1}
tokenizer: {pretrained: runs/demo/final}
train:
  loss: examples/distill.py:loss
  loss_args: {teacher: runs/demo/final, alpha: 0.5}
