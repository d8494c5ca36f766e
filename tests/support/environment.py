"""The environment of every test. Import it before torch."""

import os

# One thread makes sums repeat whatever the machine, and lets tests run side by side.
os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"WANDB_MODE": "offline", "WANDB_SILENT": "true", "WANDB_ERROR_REPORTING": "false"}
os.environ |= {"PRETRAIN_RETRY_SECONDS": "0.2", "AWS_EC2_METADATA_DISABLED": "true"}
# No test may find a real account. The fixture `s3` puts its own server's port in place of this closed one.
os.environ |= {"AWS_ACCESS_KEY_ID": "made-up-key", "AWS_SECRET_ACCESS_KEY": "made-up-secret-of-the-tests"}
os.environ |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9", "AWS_DEFAULT_REGION": "us-east-1", "AWS_MAX_ATTEMPTS": "1"}
