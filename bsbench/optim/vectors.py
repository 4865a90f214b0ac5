"""All that conjugate gradient does with a vector, beyond its operators."""

from typing import Any

import torch

# A torch tensor. A study compiles the same code for NumPy's arrays, with its own of these three.
Vector = Any


def dot(one: Vector, other: Vector) -> Any:
    return (one * other).sum()  # in a cascade, which rounds less than BLAS does


def norm(vector: Vector) -> float:
    return float(torch.linalg.vector_norm(vector))


def along(start: Vector, length: Any, direction: Vector) -> Vector:
    """start + length · direction"""
    return torch.addcmul(
        start, torch.as_tensor(length, dtype=start.dtype, device=start.device), direction
    )
