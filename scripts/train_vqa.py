"""Train, prune and score a model: the same command as `vqa train`."""

import sys

from vqa.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
