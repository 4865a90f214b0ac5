"""Step several optimizers as one, such as Muon for the hidden matrices and AdamW for the rest."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class Combined(Optimizer):
    """This steps, schedules and saves several optimizers. Only the first gets a closure.

    They need not derive from `Optimizer`, as long as they have its methods.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = list(parts)
        defaults = getattr(parts[0], "defaults", {})
        super().__setstate__({"defaults": defaults, "state": {}})  # the parts own the groups

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        first, *rest = self.parts
        loss = first.step(closure) if closure else first.step()
        for part in rest:
            part.step()
        return loss

    def diagnostics(self) -> Any:
        return getattr(self.parts[0], "diagnostics", dict)()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)


class MatrixSplit(Combined):
    """This joins two optimizers. The first sees each hidden weight as a matrix, a row per output.

    Args:
        for_matrices: Makes the first optimizer, from those matrices.
        for_rest: Makes the second, given the first. It may return None.
    """

    def __init__(
        self,
        hidden: Sequence[Tensor],
        for_matrices: Callable[[list[Tensor]], Optimizer],
        for_rest: Callable[[Optimizer], Optimizer | None],
    ) -> None:
        self.pairs = [
            (weight, nn.Parameter(weight.detach().view(len(weight), -1))) for weight in hidden
        ]
        first = for_matrices([matrix for _, matrix in self.pairs])
        super().__init__([part for part in (first, for_rest(first)) if part is not None])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        def linked_closure() -> Any:
            loss = closure() if closure else None
            self._link_gradients()
            return loss

        self._link_gradients()
        return super().step(linked_closure if closure else None)

    def _link_gradients(self) -> None:
        for weight, matrix in self.pairs:
            matrix.grad = None if weight.grad is None else weight.grad.reshape(matrix.shape)


def parts_of(optimizer: Any) -> list[Any]:
    """Return the optimizers that one is combined of, or else itself."""
    if isinstance(optimizer, Combined):
        return [each for part in optimizer.parts for each in parts_of(part)]
    return [optimizer]


def auxiliary_groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the groups that Adam trains beside an optimizer of hidden matrices."""
    if isinstance(optimizer, MatrixSplit):
        return [group for part in optimizer.parts[1:] for group in part.param_groups]
    groups = optimizer.param_groups
    is_marked = any(group.get("use_muon") for group in groups)
    return [group for group in groups if is_marked and group.get("use_muon") is False]
