import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch

from bsbench.launch.devices import describe_hardware

from .epochs import gpu_resnet_rows, mnist_rows, ptb_rows, resnet_rows
from .steps import step_rows
from .study import study_rows
from .timing import Comparison

SUITES: dict[str, Callable[[], Iterator[Comparison]]] = {
    "mnist": mnist_rows,
    "resnet": resnet_rows,
    "step": partial(step_rows, "cpu"),
    "ptb": ptb_rows,
    "study": study_rows,
    "gpu-step": partial(step_rows, "cuda"),
    "gpu-resnet": gpu_resnet_rows,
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
    print("| Work | Baseline | bsbench, ms | Baseline, ms | Speed-up | Target |")
    print("|---|---|---:|---:|---:|---|")
    for name in names:
        for work, baseline, ours, theirs, target in SUITES[name]():
            verdict = ""
            if target is not None:
                verdict = f"{target:.2g}×, {'met' if theirs / ours >= target else 'missed'}"
            times = f"{ours * 1e3:.4g} | {theirs * 1e3:.4g} | {theirs / ours:.2f}×"
            print(f"| {work} | {baseline} | {times} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
