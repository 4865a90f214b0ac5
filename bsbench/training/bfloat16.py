"""Emulate bfloat16 matrix products, which Muon uses, on a CPU without instructions for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "matmul", "__matmul__"})


def lacks_bfloat16(device: torch.device) -> bool:
    has_mkldnn = torch.backends.mkldnn.is_available()
    return device.type == "cpu" and not (
        has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class ProductsInFloat32(TorchFunctionMode):
    """This mode sums bfloat16 products in float32 and rounds the result, as hardware does.

    torch's own fallback is over ten times slower, which would distort a comparison of times.
    """

    was_needed = False

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (
            getattr(func, "__name__", "") in PRODUCTS
            and len(args) > 1
            and all(isinstance(each, Tensor) and each.dtype == torch.bfloat16 for each in args)
            and kwargs.keys() <= {"alpha", "beta"}
        ):
            self.was_needed = True
            return func(*(each.float() for each in args), **kwargs).bfloat16()
        return func(*args, **kwargs)
