import pytest

from bsbench.report import write


@pytest.fixture(autouse=True)
def without_figures(monkeypatch, request):
    if "figures" not in request.node.name:
        monkeypatch.setattr(write, "MAX_FIGURES", 0)
