"""Multiply a model's dense layers with oneDNN, on processors where that is twice as fast.

torch's own products come from MKL, which is at its best only on Intel's processors. The choice
goes by the processor and the shapes, and never by a timing, so a resumed run takes the same one.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

MIN_ROWS = 32
MIN_PRODUCTS = 1 << 21  # below this, a call from Python costs more than it saves


@cache
def gains_from_onednn() -> bool:
    found = torch.cpu.get_capabilities()
    is_amd_avx512 = found.get("avx512_f") and "AMD" in found.get("cpu_name", "")
    return bool(
        is_amd_avx512 and torch.backends.mkl.is_available() and torch.backends.mkldnn.enabled
    )


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    products = input.numel() * len(weight)
    if products < max(MIN_PRODUCTS, MIN_ROWS * weight.numel()) or not _is_ordinary(input, weight):
        return functional.linear(input, weight, bias)
    if input.ndim == 2:
        return _Linear.apply(input, weight, bias)
    return _Linear.apply(input.flatten(0, -2), weight, bias).unflatten(0, input.shape[:-1])


def _is_ordinary(input: Tensor, weight: Tensor) -> bool:
    """Return false for whatever only torch's own layer supports, such as autocast or `vmap`."""
    return (
        type(input) is Tensor
        and input.dtype == weight.dtype == torch.float32
        and input.layout == weight.layout == torch.strided
        and not input.is_nested
        and input.is_cpu
        and input.shape[-1] == weight.shape[1]
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # a gradient that is itself to be differentiated
        return functional.linear(left, right, bias)
    if not (right.is_contiguous() or right.T.is_contiguous()):
        right = right.contiguous()  # oneDNN would take its slowest kernel
    return torch.ops.mkldnn._linear_pointwise.default(left, right, bias, "none", [], "")


def _summed_over_rows(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.T @ right`, in the order that transposes less memory."""
    if left.numel() <= right.numel() + left.shape[1] * right.shape[1]:
        return _times_transposed(left.T, right.T)
    return _times_transposed(right.T, left.T).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return _times_transposed(input, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient], (input, weight) = gradients, context.saved_tensors
        of_input, of_weight, of_bias = context.needs_input_grad
        return (
            _times_transposed(gradient, weight.T) if of_input else None,
            _summed_over_rows(gradient, input) if of_weight else None,
            gradient.sum(0) if of_bias else None,
        )
