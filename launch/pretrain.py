"""The script for `accelerate launch`, `deepspeed`, torchrun, `srun` and `mpirun`: pretrain.py [CONFIG] [key=value ...]"""

import sys

from framework.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
