import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from bsbench.launch.devices import describe_hardware

from .commands import compare_rows, start_rows, sweep_rows, table_rows
from .epochs import malloc_rows, mnist_rows, ptb_rows, resnet_rows
from .gpu import gpu_lstm_rows, gpu_resnet_rows
from .steps import step_rows
from .study import study_rows
from .suite import suite_rows
from .timing import Comparison

SUITES: dict[str, Callable[[], Iterator[Comparison]]] = {
    "start": start_rows,
    "sweep": sweep_rows,
    "table": table_rows,
    "compare": compare_rows,
    "mnist": mnist_rows,
    "suite": suite_rows,
    "resnet": resnet_rows,
    "step": partial(step_rows, "cpu"),
    "ptb": ptb_rows,
    "study": study_rows,
    "malloc": malloc_rows,
    "gpu-step": partial(step_rows, "cuda"),
    "gpu-resnet": gpu_resnet_rows,
    "gpu-lstm": gpu_lstm_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time bsbench beside its baselines.")
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    has_gpu = torch.cuda.is_available()
    names = parser.parse_args().suites or [n for n in SUITES if has_gpu or "gpu" not in n]
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"no suite {unknown[0]}")
    machine = ", ".join(
        describe_hardware(torch.device(kind)) for kind in ["cpu", "cuda"][: 1 + has_gpu]
    )
    print(f"{machine}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| Work | Baseline | bsbench, ms | Baseline, ms | Speed-up (range over rounds) |")
    print("|---|---|---:|---:|---|")
    for name in names:
        for comparison in SUITES[name]():
            print(comparison.row(), flush=True)


if __name__ == "__main__":
    main()
