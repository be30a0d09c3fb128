"""What the processes of one run do together. With one process, each of these does nothing."""

import secrets


def fresh_seed() -> int:
    """A random seed, the same in every process."""
    return secrets.randbits(32)
