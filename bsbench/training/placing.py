"""Put a model on its device, and choose the kernels that its passes use."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from bsbench.config.schema import Config, Custom, CustomOptimizer, Lstm
from bsbench.custom.optimizer import Signature
from bsbench.progress import warn
from bsbench.tasks.base import Batch, Task
from bsbench.training.dense import gains_from_onednn, use_onednn
from bsbench.training.world import World


def placed(model: nn.Module, task: Task, world: World) -> nn.Module:
    """Move a model to its device. Its weights keep the usual layout, for every optimizer."""
    config, is_cuda = task.config, world.device.type == "cuda"
    if world.size > 1 and is_cuda and config.trainer.sync_batch_norm:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model.to(world.device)
    if world.device.type == "cpu" and gains_from_onednn() and not config.trainer.compile:
        use_onednn(model)
    for module in model.modules():
        if isinstance(module, nn.RNNBase) and config.trainer.compile and world.is_leader:
            warn("trainer.compile does not speed up recurrent layers, which torch cannot compile.")
        if isinstance(module, nn.RNNBase) and is_cuda and config.trainer.precision == "bf16":
            module.forward = partial(_in_full_precision, module.forward)  # type: ignore[method-assign]
    return model


def suits_graphs(config: Config, world: World) -> bool:
    """Return whether a pass runs on one GPU, and runs none of the user's code, such as a hook."""
    settings = config.optimizer
    may_hook = isinstance(settings, CustomOptimizer) and "model" in Signature(settings).parameters
    is_ours = not (config.task or isinstance(config.model, Custom) or may_hook)
    # cuDNN replaces a recurrent layer's dropout state after every seeding, and a graph would not.
    is_recurrent = isinstance(config.model, Lstm)
    has_one_gpu = world.device.type == "cuda" and world.size == 1
    return config.trainer.cuda_graphs and has_one_gpu and is_ours and not is_recurrent


@contextmanager
def tf32_products() -> Iterator[None]:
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
def twice_differentiable(model: nn.Module) -> Iterator[None]:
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
def lone_example(model: nn.Module, batch: Batch) -> Iterator[None]:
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
