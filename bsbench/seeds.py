"""Derive independent random streams by name, and seed, save and restore the global generators."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return a seed that depends only on `seed` and a name, so no generator state is needed."""
    digest = hashlib.sha256(repr((seed, *purpose)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def seed_all(seed: int, device: torch.device = CPU) -> None:
    """Seed the global generators of torch, NumPy and Python, which a user's code may use."""
    if device == CPU:
        torch.default_generator.manual_seed(seed)  # a hundred times as fast as torch.manual_seed
    else:
        torch.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_state(device: torch.device = CPU) -> dict[str, Any]:
    """Return the global generators' state as tensors and plain types, for a checkpoint."""
    name, keys, *rest = np.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "numpy": [name, torch.from_numpy(np.array(keys, np.int64)), *rest],
        "python": random.getstate(),
    }
    if device.type in ("cuda", "mps"):
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore_random_state(state: dict[str, Any], device: torch.device = CPU) -> None:
    name, keys, *rest = state["numpy"]
    torch.set_rng_state(state["torch"])
    np.random.set_state((name, keys.numpy().astype(np.uint32), *rest))
    random.setstate(state["python"])
    if "device" in state:
        torch.get_device_module(device).set_rng_state(state["device"], device)


@contextmanager
def aside(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Draw from another stream, and afterwards go on as if nothing had been drawn."""
    state = random_state(device)
    seed_all(seed, device)
    try:
        yield
    finally:
        restore_random_state(state, device)
