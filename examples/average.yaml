# The demo, with an average of its weights. `pretrain eval runs/averaged/average --data FILE` scores that.
extends: demo
run: {dir: runs/averaged}
callbacks:
  - {factory: "examples/average.py:Average", args: {decay: 0.95}}
