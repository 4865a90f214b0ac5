"""Replaying passes, with an imitation of CUDA's graphs. tests/launch/test_cuda.py has real ones."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch
from support import CARELESS, assert_same_run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from bsbench.training import cuda_graphs, objective


class Graph(TorchDispatchMode):
    """As in CUDA, a replay runs no Python, and reads and writes the memory that was recorded."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "it would wait"
        results = function(*arguments, **options or {})
        pinned = tree_map_only(torch.Tensor, torch.ops.aten.alias.default, (arguments, results))
        self.calls.append((function, options or {}, *pinned))
        return results

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, options, arguments, results in self.calls:
            if not function.is_view:
                new = tree_leaves(function(*arguments, **options))
                for place, value in zip(tree_leaves(results), new, strict=True):
                    if isinstance(place, torch.Tensor):
                        place.copy_(value)


@contextmanager
def recording(graph, *_):
    with torch.random.fork_rng(), graph:
        yield


@pytest.mark.parametrize(
    "line, replays",
    [
        ("optimizer=adam trainer.accumulate=2 trainer.clip_norm=0.5 model=cnn", 4),
        ("optimizer=mine.KeepsGradients", 4),
        ("optimizer=mine.ReplacesWeights", 0),
        ("optimizer=torch.optim.LBFGS optimizer.lr=0.05 +optimizer.max_iter=2", 10),
    ],
)
def test_a_replayed_run_equals_a_plain_one(bench, write_code, monkeypatch, line, replays):
    write_code(mine=CARELESS)
    line += " dataset.limit_train=300 trainer.epochs=2"  # with a short last batch
    plain = bench.train(line)
    for name in "graph_pool_handle", "current_device", "current_stream":
        monkeypatch.setattr(torch.cuda, name, Mock())
    for name, imitation in ("CUDAGraph", Graph), ("graph", recording), ("stream", nullcontext):
        monkeypatch.setattr(torch.cuda, name, imitation)
    monkeypatch.setattr(cuda_graphs, "_recording_stream", Mock())
    monkeypatch.setattr(objective, "suits_graphs", lambda *_: True)
    monkeypatch.setattr(Graph, "replays", 0)
    assert_same_run(bench.train(line), plain)
    assert Graph.replays == replays
