"""Replay a training pass from a CUDA graph, since launching its kernels is slower than they are.

A graph holds the same kernels as the pass that it records, so it changes no number. It holds no
Python, and it reads fixed addresses, so it is only for passes that run none of a user's code.
"""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module
from torch.utils._pytree import tree_leaves, tree_map_only


class CudaGraphs:
    """This runs a function as it is for inputs of a new shape, and from a graph after that."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.recorded_with = self._weights_now()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Any] | None] = {}
        self.memory = torch.cuda.graph_pool_handle()

    @property
    def are_valid(self) -> bool:
        """Return false if an optimizer has replaced or frozen a weight, or set a hook."""
        has_hooks = module._has_any_global_hook()
        return not has_hooks and self._weights_now() == self.recorded_with

    def call[T](self, shape: Hashable, function: Callable[..., T], *inputs: Any) -> T:
        """Return the function's outputs, whose tensors are overwritten by the next call."""
        stream = _recording_stream(torch.cuda.current_device())
        if shape not in self.graphs:
            self.graphs[shape] = None
            # cuDNN and cuBLAS set themselves up for a stream at its first use.
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                outputs = function(*inputs)
            torch.cuda.current_stream().wait_stream(stream)
            return outputs
        if (recorded := self.graphs[shape]) is None:
            graph, fixed = torch.cuda.CUDAGraph(), tree_map_only(Tensor, torch.clone, inputs)
            with _without_collection(), torch.cuda.graph(graph, self.memory, stream):
                recorded = self.graphs[shape] = graph, _tensors(fixed), function(*fixed)
        graph, places, outputs = recorded
        for place, tensor in zip(places, _tensors(inputs), strict=True):
            place.copy_(tensor)
        graph.replay()
        return outputs

    def _weights_now(self) -> list[tuple]:
        return [
            (w.data_ptr(), w.requires_grad, w._backward_hooks, w._post_accumulate_grad_hooks)
            for w in self.weights
        ]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@contextmanager
def _without_collection() -> Iterator[None]:
    """Keep Python from freeing an old graph meanwhile, which CUDA forbids while it records."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
