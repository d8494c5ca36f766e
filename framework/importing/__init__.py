"""`pretrain import`: from a checkpoint of the Hugging Face Trainer, Accelerate or DeepSpeed to one of ours."""
