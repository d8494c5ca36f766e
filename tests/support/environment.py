"""The environment of every test. Import it before torch."""

import os

# One thread makes sums repeat whatever the machine, and lets tests run side by side.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"PRETRAIN_RETRY_SECONDS": "0.2", "AWS_EC2_METADATA_DISABLED": "true"}
