"""Compute the gradients and scores of a task's model on this process's device."""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from bsbench import interrupts
from bsbench.config.schema import Config, Custom, CustomOptimizer
from bsbench.custom.optimizer import Signature
from bsbench.errors import InputError
from bsbench.seeds import CPU, aside, derive_seed, random_state, restore_random_state, seed_all
from bsbench.tasks.base import Batch, Model, Piece, Shard, Split, Sums, Task
from bsbench.tasks.streaming import to_device
from bsbench.training.checkpoint import State
from bsbench.training.cuda_graphs import CudaGraphs
from bsbench.training.parameters import Parameters
from bsbench.training.world import World


class Tally:
    """A tally adds up sums over batches on the device, so that no step waits for the host."""

    def __init__(self, world: World) -> None:
        self.world, self.targets = world, 0
        self.sums: Sums = {}

    def add(self, sums: Sums, targets: int) -> None:
        self.targets += targets
        for name, value in sums.items():
            if name in self.sums:
                self.sums[name].add_(value)
            else:
                self.sums[name] = value.to(self.world.device, self.world.sum_dtype, copy=True)

    def means(self) -> dict[str, float]:
        """Return the means over all batches and ranks."""
        totals = self.world.add_up(torch.stack(list(self.sums.values())))
        return dict(zip(self.sums, (totals / self.targets).tolist(), strict=True))


class Objective:
    def __init__(self, task: Task, seed: int, world: World, by_batch: bool = True) -> None:
        """Build the model. Set `by_batch` false if gradients are summed over the training set."""
        config = task.config
        self.task, self.world, self.trainer = task, world, config.trainer
        self.train_split = task.splits["train"]
        self.batch_size = self.trainer.batch_size or self.train_split.size
        self.shard = Shard(world.rank, world.size, self.trainer.accumulate)
        self.carried: dict[int, Any] = {}  # per piece, such as an LSTM's state
        self.keeps_sparse = isinstance(config.optimizer, Custom) and not config.range_test

        seed_all(derive_seed(seed, "weights"), world.device)
        self.model = _placed(task.model(seed), task, world)
        self.parameters = Parameters(self.model, partial(run_once, task, self.model))
        self.weights = self.parameters.weights

        # With static shapes, a short last batch gets its own kernels, and slows no other.
        compile_model = self.trainer.compile
        trained: Model = torch.compile(self.model, dynamic=False) if compile_model else self.model
        self.compile_seconds, self._compiled_for = 0.0, set[Hashable]()
        self._graphs = CudaGraphs(self.weights) if _suits_graphs(config, world) else None
        self._measure: Callable[[Any, Any], tuple[Sums, Any]] = partial(task.measure, trained)
        self._ddp = None
        if world.size > 1 and by_batch:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first step, which would change the order of a resumed run's sums.
            self._measure = self._ddp = DistributedDataParallel(
                _Measurer(self.model, self._measure), find_unused_parameters=True
            )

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
        shape = batch.targets, any(state is not None for state in self.carried.values())
        with self._counting_as_compilation(shape) if self.trainer.compile else nullcontext():
            if self._graphs is None or create_graph or not self._graphs.are_valid:
                return self._gradient(batch, create_graph)
            *results, gradients = self._graphs.call(shape, self._to_record, batch, self.carried)
            # Copies, since an optimizer may keep a gradient beyond the next pass.
            copies = torch._foreach_mul(list(gradients.values()), 1)
            for weight, gradient in zip(gradients, copies, strict=True):
                weight.grad = gradient
            sums, norm, self.carried = tree_map_only(Tensor, torch.clone, results)
            return sums, norm

    def _to_record(self, batch: Batch, carried: dict[int, Any]) -> tuple:
        """Compute a gradient with all that it reads as arguments, and all it leaves as results."""
        self.carried = dict(carried)
        sums, norm = self._gradient(batch)
        return sums, norm, self.carried, {w: w.grad for w in self.weights if w.grad is not None}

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
        with _twice_differentiable(self.model) if create_graph else nullcontext():
            sums = self.backward(batch, self.world.size / batch.targets, create_graph)
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if not gradients:
            raise InputError("The backward pass left no gradients, so there is no step to take.")
        if not self.keeps_sparse and any(gradient.is_sparse for gradient in gradients):
            for weight in self.weights:  # fused kernels, weight decay and Adam all refuse them
                weight.grad = None if weight.grad is None else weight.grad.to_dense()
        with torch.no_grad():
            values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(values)))
            if self.trainer.clip_norm is not None:
                nn.utils.clip_grads_with_norm_(self.weights, self.trainer.clip_norm, norm)
        return sums, norm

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
        tally, carried = Tally(self.world), dict[int, Any]()
        self.model.eval()
        with aside(0, self.world.device):
            for batch in split.batches(self.task.evaluation_batch, self.shard):
                interrupts.check()
                tally.add(self.sums(batch, carried), batch.targets)
        self.model.train()
        return self.task.scores(tally.means())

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

    def _products(self) -> AbstractContextManager:
        is_tf32 = self.world.device.type == "cuda" and self.trainer.precision != "fp32"
        return _tf32_products() if is_tf32 else nullcontext()

    def _forward(
        self, measure: Callable, piece: Piece, batch: Batch, carried: dict[int, Any], number: int
    ) -> Sums:
        with _lone_example(self.model, batch) if piece.examples == 1 else nullcontext():
            if self.trainer.precision == "bf16":
                with torch.autocast(self.world.device.type, torch.bfloat16):
                    sums, carried[number] = measure(piece.data, carried.get(number))
            else:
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


def _placed(model: nn.Module, task: Task, world: World) -> nn.Module:
    config, is_cuda = task.config, world.device.type == "cuda"
    if world.size > 1 and is_cuda and config.trainer.sync_batch_norm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.to(world.device)
    # Channels last is faster, but other people's code takes views that need the usual layout.
    is_ours = not any(isinstance(s, Custom) for s in (config.task, config.model, config.optimizer))
    for module in model.modules():
        if isinstance(module, nn.Conv2d) and is_ours:
            module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if isinstance(module, nn.RNNBase) and is_cuda and config.trainer.precision == "bf16":
            module.forward = partial(_in_full_precision, module.forward)  # type: ignore[method-assign]
    return model


def _suits_graphs(config: Config, world: World) -> bool:
    """Return whether a pass runs on one GPU, and runs none of the user's code, such as a hook."""
    settings = config.optimizer
    may_hook = isinstance(settings, CustomOptimizer) and "model" in Signature(settings).parameters
    is_ours = not (config.task or isinstance(config.model, Custom) or may_hook)
    return world.device.type == "cuda" and world.size == 1 and is_ours


@contextmanager
def _tf32_products() -> Iterator[None]:
    """Allow TF32 in the model's matrix products alone, and so not in an optimizer's own."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def _in_full_precision(forward: Callable, inputs: Any, *rest: Any, **options: Any) -> Any:
    """Run a recurrent layer in float32. Autocast would use float16, whose gradients underflow."""
    with torch.autocast("cuda", enabled=False):
        return forward(inputs.float(), *rest, **options)


@contextmanager
def _twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Turn off fused attention and cuDNN's recurrent layers, which have no second derivative."""
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        stack.enter_context(warnings.catch_warnings())
        # The cycle that torch warns of is broken when the next step drops the gradients.
        warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph")
        yield


@contextmanager
def _lone_example(model: nn.Module, batch: Batch) -> Iterator[None]:
    """Make BatchNorm use its running statistics wherever it gets one value per channel."""

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        norm.train(inputs[0].numel() > inputs[0].shape[1])

    kinds: Any = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    if batch.copies > 1:  # otherwise the synchronised kind sees the other ranks' examples
        kinds |= nn.SyncBatchNorm
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, kinds) and module.training:
                undo.enter_context(module.register_forward_pre_hook(choose_mode))
                undo.callback(module.train)
        yield
