"""Compute the gradients and scores of a task's model on this process's device."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bsbench import interrupts
from bsbench.errors import InputError
from bsbench.seeds import CPU, aside, derive_seed, random_state, restore_random_state, seed_all
from bsbench.tasks.base import Batch, Model, Piece, Shard, Split, Sums, Task, count_key
from bsbench.tasks.endless import EndlessSplit
from bsbench.tasks.streaming import to_device
from bsbench.training.checkpoint import State
from bsbench.training.cuda_graphs import CudaGraphs
from bsbench.training.parameters import Parameters
from bsbench.training.placing import (
    lone_example,
    placed,
    suits_graphs,
    tf32_products,
    twice_differentiable,
)
from bsbench.training.tally import Tally
from bsbench.training.world import World


class Objective:
    def __init__(self, task: Task, seed: int, world: World, by_batch: bool = True) -> None:
        """Build the model. Set `by_batch` false if gradients are summed over the training set."""
        config = task.config
        self.task, self.world, self.trainer = task, world, config.trainer
        self.train_split = task.splits["train"]
        self.batch_size = self.trainer.batch_size or self.train_split.size
        self.shard = Shard(world.rank, world.size, self.trainer.accumulate)
        self.carried: dict[int, Any] = {}  # per piece, such as an LSTM's state
        self.keeps_sparse = False  # whether the optimizer gets sparse gradients as they are

        seed_all(derive_seed(seed, "weights"), world.device)
        self.model = placed(task.model(seed), task, world)
        task.check_scores(self.model)
        self.parameters = Parameters(self.model, partial(run_once, task, self.model))
        self.weights = self.parameters.weights

        # With static shapes, a short last batch gets its own kernels, and slows no other.
        compile_model = self.trainer.compile
        trained: Model = torch.compile(self.model, dynamic=False) if compile_model else self.model
        self.compile_seconds, self._compiled_for = 0.0, set[Hashable]()
        self._graphs = CudaGraphs(self.weights) if suits_graphs(config, world) else None
        self._measure: Callable[[Any, Any], tuple[Sums, Any]] = partial(task.measure, trained)
        self._ddp = None
        if world.size > 1 and by_batch:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first step, which would change the order of a resumed run's sums.
            self._measure = self._ddp = DistributedDataParallel(
                _Measurer(self.model, self._measure), find_unused_parameters=True
            )

    def place(self, step: int) -> tuple[int, int]:
        """Return which pass over the training data a step is in, and where in that pass."""
        if isinstance(self.train_split, EndlessSplit):
            return 0, step
        return divmod(step, self.train_split.batch_count(self.batch_size))

    def training_pass(self, seed: int, skip: int, mid_pass: State) -> Iterator[Batch]:
        """Start an epoch. To resume after `skip` batches, pass the `mid_pass_state` saved then."""
        self.model.train()
        self.carried = {}
        seed_all(derive_seed(seed, "dropout", self.world.rank), self.world.device)
        batches = self.train_split.batches(self.batch_size, self.shard, seed, skip)
        if skip:
            self.carried = to_device(mid_pass["carried"], self.world.device)
            restore_random_state(mid_pass["random"], self.world.device)
        return batches

    def mid_pass_state(self) -> State:
        """Return the carried and random state that this rank needs to resume within an epoch."""
        return to_device({"carried": self.carried, "random": random_state(self.world.device)}, CPU)

    def model_state(self) -> State:
        return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}

    def gradient(self, batch: Batch, create_graph: bool = False) -> tuple[Sums, Tensor]:
        """Leave the mean loss's gradient in the weights. Return the sums and its unclipped norm."""
        shape = batch.targets  # which settles the shapes of a built-in task's tensors
        with self._counting_as_compilation(shape) if self.trainer.compile else nullcontext():
            if self._graphs is None or create_graph or not self._graphs.are_valid:
                return self._gradient(batch, create_graph)
            sums, norm, gradients = self._graphs.call(shape, self._to_record, batch)
            # Copies, since an optimizer may keep a gradient beyond the next pass.
            copies = torch._foreach_mul(list(gradients.values()), 1)
            for weight, gradient in zip(gradients, copies, strict=True):
                weight.grad = gradient
            return {name: value.clone() for name, value in sums.items()}, norm.clone()

    def _to_record(self, batch: Batch) -> tuple[Sums, Tensor, dict[Tensor, Tensor]]:
        sums, norm = self._gradient(batch)
        return sums, norm, {each: each.grad for each in self.weights if each.grad is not None}

    @contextmanager
    def _counting_as_compilation(self, shape: Hashable) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if shape not in self._compiled_for:
            self._compiled_for.add(shape)
            self.compile_seconds += time.perf_counter() - started

    def _gradient(self, batch: Batch, create_graph: bool = False) -> tuple[Sums, Tensor]:
        for weight in self.weights:
            weight.grad = None
        # DDP averages over ranks. Undoing that weights uneven shares of a batch exactly.
        with twice_differentiable(self.model) if create_graph else nullcontext():
            sums = self.backward(batch, self.world.size / batch.targets, create_graph)
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if not gradients:
            raise InputError("The backward pass left no gradients, so there is no step to take.")
        if count_key("loss") in sums:  # which is known only now
            torch._foreach_mul_(gradients, batch.targets / self._count(sums, batch))
        if not self.keeps_sparse and any(gradient.is_sparse for gradient in gradients):
            for weight in self.weights:  # fused kernels, weight decay and Adam all refuse them
                weight.grad = None if weight.grad is None else weight.grad.to_dense()
        with torch.no_grad():
            values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values)))
            if self.trainer.clip_norm is not None:
                nn.utils.clip_grads_with_norm_(self.weights, self.trainer.clip_norm, norm)
        return sums, norm

    def mean_loss(self, sums: Sums, batch: Batch) -> Tensor:
        """Return a whole batch's loss, so that all ranks take the same decisions."""
        return self.world.add_up(sums["loss"].clone()) / self._count(sums, batch)

    def _count(self, sums: Sums, batch: Batch) -> float:
        count = sums.get(count_key("loss"))
        return batch.targets if count is None else self.world.add_up(count.clone()).item() or 1

    def backward(self, batch: Batch, scale: float, create_graph: bool = False) -> Sums:
        """Add `scale` times the summed loss's gradient to each `.grad`, and return the sums."""
        parts = []
        for number, piece in enumerate(batch.pieces):
            waits = self._ddp is not None and number + 1 < len(batch.pieces)
            with self._ddp.no_sync() if self._ddp and waits else nullcontext(), self._products():
                sums = self._forward(self._measure, piece, batch, self.carried, number)
                loss = sums["loss"]
                loss.backward(loss.new_full((), scale / batch.copies), create_graph=create_graph)
            parts.append(sums | {"loss": loss.detach()})
        return _total(parts, batch)

    @torch.no_grad()
    def sums(self, batch: Batch, carried: dict[int, Any]) -> Sums:
        measure = partial(self.task.measure, self.model)
        pieces = enumerate(batch.pieces)
        with self._products():
            return _total([self._forward(measure, p, batch, carried, n) for n, p in pieces], batch)

    def evaluate(self, split: Split) -> dict[str, float]:
        """Return the task's scores on a split, without affecting the training that follows."""
        tally, carried, outputs = Tally(self.world), dict[int, Any](), []
        self.model.eval()
        with aside(0, self.world.device):
            for batch in split.batches(self.task.evaluation_batch, self.shard):
                interrupts.check()
                tally.add(self.sums(batch, carried), batch.targets)
                if self.task.has_outputs:
                    is_a_copy = batch.copies > 1 and not self.world.is_leader
                    outputs.append([] if is_a_copy else list(map(self._outputs, batch.pieces)))
        self.model.train()
        by_batch = zip(*self.world.from_all(outputs), strict=True) if outputs else ()
        in_order = [piece for of_ranks in by_batch for pieces in of_ranks for piece in pieces]
        return self.task.scores(tally.means(), in_order)

    @torch.no_grad()
    def _outputs(self, piece: Piece) -> list[Tensor]:
        with self._products(), self._autocast():
            return self.task.piece_outputs(self.model, piece.data)

    def rewinder(self) -> Callable[[], None]:
        """Return a function that undoes a forward pass, so a closure can repeat one batch."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        carried, state = dict(self.carried), random_state(self.world.device)

        def rewind() -> None:
            for buffer, saved in buffers:
                buffer.data.copy_(saved)  # `.data` keeps valid any graph that an optimizer holds
            self.carried = dict(carried)
            restore_random_state(state, self.world.device)

        return rewind

    def _autocast(self) -> AbstractContextManager:
        is_bf16 = self.trainer.precision == "bf16"
        return torch.autocast(self.world.device.type, torch.bfloat16) if is_bf16 else nullcontext()

    def _products(self) -> AbstractContextManager:
        is_tf32 = self.world.device.type == "cuda" and self.trainer.precision != "fp32"
        return tf32_products() if is_tf32 else nullcontext()

    def _forward(
        self, measure: Callable, piece: Piece, batch: Batch, carried: dict[int, Any], number: int
    ) -> Sums:
        alone = lone_example(self.model, batch) if piece.examples == 1 else nullcontext()
        with alone, self._autocast():
            sums, carried[number] = measure(piece.data, carried.get(number))
        return sums


def run_once(task: Task, model: nn.Module) -> None:
    """Run a forward pass on two examples, without changing buffers or random state."""
    with aside(0, task.device):
        task.measure(
            model.eval(), next(task.splits["train"].batches(2, Shard())).pieces[0].data, None
        )
    model.train()


class _Measurer(nn.Module):
    """This module lets DDP wrap the loss, so that a task's code gets the unwrapped model."""

    def __init__(self, model: nn.Module, measure: Callable) -> None:
        super().__init__()
        self.model, self.measure = model, measure

    def forward(self, data: Any, carried: Any) -> Any:
        return self.measure(data, carried)


def _total(parts: list[Sums], batch: Batch) -> Sums:
    if len(parts) == 1 and batch.copies == 1:
        return parts[0]
    dtype = torch.float32 if parts[0]["loss"].is_mps else torch.float64
    return {name: sum(part[name].to(dtype) for part in parts) / batch.copies for name in parts[0]}  # type: ignore[misc]
