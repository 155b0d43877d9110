"""Train an agent behind a safety filter. See `python train.py --help`."""

import sys

from safe_wrappers.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
