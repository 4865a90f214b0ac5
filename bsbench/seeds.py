"""Independent random streams, each named by what it is for."""

import hashlib


def derive_seed(seed: int, *purpose: str | int) -> int:
    """A stream depends on its name alone, so resuming needs no generator state."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
