"""The script for launchers, as in: accelerate launch launch/pretrain.py [CONFIG] [key=value ...]"""

import sys

from framework.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
