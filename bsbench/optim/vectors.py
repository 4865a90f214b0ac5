"""Conjugate gradient needs these vector operations, besides the arithmetic operators."""

from typing import Any

import torch

# A torch tensor. A study compiles the same code for NumPy, and overloads these three functions.
Vector = Any


def dot(one: Vector, other: Vector) -> Any:
    return (one * other).sum()  # torch's cascade sum rounds less than a BLAS dot product


def norm(vector: Vector) -> float:
    return float(torch.linalg.vector_norm(vector))


def along(start: Vector, length: Any, direction: Vector) -> Vector:
    """Return start + length · direction."""
    return torch.addcmul(
        start, torch.as_tensor(length, dtype=start.dtype, device=start.device), direction
    )
