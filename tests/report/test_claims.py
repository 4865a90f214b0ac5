import numpy as np
import pytest
from invented import REPORT, invent, invent_study, table

from bsbench.report.papers import PAPERS

JITTER = np.array([1.0001, 0.9999, 1])
RATES = {
    "mnist": {"bsadam": "min_lr=0.01 optimizer.max_lr=0.5", "adagrad": "lr=0.001"},
    "ptb": {"bsadam": "min_lr=5 optimizer.max_lr=100", "adagrad": "lr=0.001"},
}
RATES["cifar10"] = RATES["mnist"]
TASKS = {"MNIST": "dataset=mnist", "CIFAR": "dataset=cifar10 model=senet34", "PTB": "dataset=ptb"}


@pytest.mark.parametrize(
    "bsadam, epochs, verdict",
    [
        ([0.9801, 0.9799, 0.9800], 100, "reproduced"),
        ([0.9701, 0.9699, 0.9700], 100, "not reproduced"),
        ([0.9700, 0.9900, 0.9800], 100, "inconclusive"),
        ([0.9801, 0.9799, 0.9800], 10, "not run at the paper's scale"),
    ],
)
def test_verdicts(bench, bsadam, epochs, verdict):
    task = f"dataset=mnist trainer.epochs={epochs}"
    invent(f"{task} optimizer=sgdm", [0.98] * 3)
    invent(f"{task} optimizer=sgdm optimizer.lr=0.5", [0.5] * 3)  # not the paper's rate
    invent(f"{task} optimizer.min_lr=0.01 optimizer.max_lr=0.5", bsadam)
    bench("report runs")
    assert table("claims").Verdict[0] == verdict


@pytest.mark.parametrize("holds", [True, False])
@pytest.mark.parametrize("claim", PAPERS["claims"], ids=lambda claim: claim["text"])
def test_every_claim_both_ways(bench, claim, holds):
    for side in "ahead", "behind":
        for name in claim.get(side, []):
            is_good = (side == "ahead") == holds
            if task := TASKS.get(claim["where"][0].split("-")[0]):
                data = task.split()[0].removeprefix("dataset=")
                line = f"optimizer={name}"
                if name in ("exponential", "trigonometric"):
                    line, name = f"optimizer.schedule={name}", "bsadam"
                line += f" optimizer.{RATES[data][name]}" if name in RATES[data] else ""
                scores = JITTER * ((80 if is_good else 90) if data == "ptb" else 0.8 + is_good / 10)
                invent(f"{task} {line}", scores, scores if data == "ptb" else None)
            else:
                invent_study(
                    f"dataset=yeast optimizer={name} simulations=500",
                    test_accuracy=np.full(5000, 0.9 if is_good else 0.8),
                    evaluations=10 if is_good else 20,
                    status="goal_met" if is_good or claim["measure"] != "success" else "stationary",
                )
    bench("report runs")
    [verdict] = table("claims").query("Claim == @claim['text']").Verdict
    assert verdict.partition(" (")[0] == ("reproduced" if holds else "not reproduced")


def test_two_seeds_settle_no_claim_and_other_tasks_show_none(bench):
    invent("optimizer=sgdm", [0.9])
    bench("report runs")
    assert not (REPORT / "tables/claims.csv").exists()
    invent("dataset=mnist optimizer=sgdm", [0.9] * 2)
    invent("dataset=mnist optimizer.min_lr=0.01 optimizer.max_lr=0.5", [0.99] * 2)
    bench("report runs")
    assert table("claims").Verdict[0] == "inconclusive" and set(table("claims").Task) == {
        "MNIST MLP"
    }
