"""`jaxllama-convert`, and `python -m convert` in a checkout: other names for `jaxllama convert`."""

import sys

from jaxllama import cli


def main() -> None:
    cli.main(["convert", *sys.argv[1:]])


if __name__ == "__main__":
    # The command imports this package by its installed name, which a bare checkout lacks.
    sys.modules.setdefault("jaxllama_convert", sys.modules[__package__])
    main()
