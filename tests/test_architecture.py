"""Imports run one way."""

import ast

import pytest
from support import ROOT

# Each may import those before it.
LAYERS = [
    *(
        "bracket",
        "errors",
        "caches",
        "interrupts",
        "progress",
        "processes",
        "watchdog",
        "seeds",
        "optim",
        "models",
        "config",
        "data",
        "custom",
    ),
    *(
        "runs",
        "report",
        "tasks",
        "training",
        "study",
        "launch",
        "comparison",
        "loading",
        "api",
        "cli",
    ),
    *("__init__", "__main__"),
]
HYDRA = {"hydra", "omegaconf", "bsbench.config.compose", "bsbench.config.plan"}
WITH_TORCH = {
    "torch",
    *(f"bsbench.{name}" for name in ("seeds", "optim", "models", "data", "custom")),
}
FORBIDDEN = {
    "optim": {f"bsbench.{name}" for name in LAYERS if name not in ("optim", "bracket")},
    "models": {f"bsbench.{name}" for name in LAYERS if name != "models"},
    "config": WITH_TORCH,
    "runs": WITH_TORCH,
    "report": WITH_TORCH,
}
MAY_USE_HYDRA = ("config/compose.py", "config/plan.py", "comparison/parse.py", "api.py", "cli/")
FILES = [path.relative_to(ROOT / "bsbench") for path in sorted(ROOT.glob("bsbench/**/*.py"))]


def imports(file):
    """With every package that leads to them, and also those inside functions."""
    for node in ast.walk(ast.parse((ROOT / "bsbench" / file).read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*filter(None, [getattr(node, "module", "")]), alias.name]
                parts = ".".join(parts).split(".")
                yield from (".".join(parts[: n + 1]) for n in range(len(parts)))


@pytest.mark.parametrize("file", FILES, ids=str)
def test_direction_of_imports(file):
    layer = file.parts[0].removesuffix(".py")
    later = {f"bsbench.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]}
    hydra = set() if file.as_posix().startswith(MAY_USE_HYDRA) else HYDRA
    assert not set(imports(file)) & (later | hydra | FORBIDDEN.get(layer, set()))
