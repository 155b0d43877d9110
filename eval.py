"""Evaluate a saved run. See `python eval.py --help`."""

import sys

from safe_wrappers.cli import main

if __name__ == "__main__":
    sys.exit(main(["eval", *sys.argv[1:]]))
