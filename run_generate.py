"""Generates text: the same as `jaxllama generate`. See --help."""

import sys

from jaxllama.cli import main

if __name__ == "__main__":
    main(["generate", *sys.argv[1:]])
