"""Compare neural-network optimizers. The optimizers themselves are in `bsbench.optim`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bsbench.loading import load_curves, load_model, load_runs

__all__ = ["load_curves", "load_model", "load_runs"]


def __getattr__(name: str) -> Any:
    """Late, so that neither the command nor the optimizers have to import pandas."""
    if name not in __all__:
        raise AttributeError(f"module 'bsbench' has no attribute {name!r}")
    from bsbench import loading

    return getattr(loading, name)
