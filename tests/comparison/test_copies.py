"""The promise itself, on real training with real tuning. scripts/check_compare is the large one."""

import pytest
from scipy.stats import binomtest

from bsbench.comparison.parse import parse_comparison
from bsbench.comparison.space import DECAY_IN_GRADIENT, DECOUPLED_DECAY
from bsbench.config.compose import Composer
from bsbench.report.judge import judge
from scripts.check_compare import made

COPIES = "scripts.check_compare"
TASK = "dataset=digits model=autoencoder model.hidden=[8] trainer.steps=10 trainer.eval_every=10"


def spec_of(line):
    return parse_comparison(Composer(), f"{line} {TASK} hydra/launcher=basic".split())


@pytest.mark.parametrize("family, baseline", [("AdamW", "adamw"), ("Sgdm", "sgdm")])
def test_disguised_copies_are_seldom_told_apart(family, baseline):
    names = [f"{family}{kind}" for kind in ("Defaults", "Unit", "Both")]
    listed = ",".join([*(f"{COPIES}.{name}" for name in names), baseline])
    runs = made(spec_of(f"optimizer={listed} compare.trials=4 compare.seeds=9"))
    finals = runs.query("role == 'final'").pivot(index="seed", columns="optimizer", values="score")
    assert list(finals[names[0]]) == pytest.approx(list(finals[baseline]), rel=1e-3)
    assert (finals[names[1]] != finals[baseline]).all()  # so these are no trivial comparisons

    runs["task"] = (runs.search - 1) // 3  # three comparisons of three seeds
    rows = judge(runs, baseline, correct_over=None).query("optimizer in @names[1:]")
    assert len(rows) == 6 and rows.p_value.notna().all()
    assert binomtest((rows.verdict != "unclear").sum(), 6, 0.05, "greater").pvalue > 0.05


def test_the_kind_of_decay_is_found_by_trying_it():
    in_gradient = ["sgd", "sgdm", "adam", "bsadam", "torch.optim.NAdam", f"{COPIES}.SgdmUnit"]
    decoupled = ["adamw", "muon", f"{COPIES}.AdamWBoth", "pytorch_optimizer.Lion"]
    [task] = spec_of(f"optimizer={','.join(in_gradient + decoupled)}").tasks
    found = [candidate.space["weight_decay"] for candidate in task.candidates.values()]
    assert found == [DECAY_IN_GRADIENT] * len(in_gradient) + [DECOUPLED_DECAY] * len(decoupled)
    assert list(task.candidates["bsadam"].space) == ["betas", "weight_decay", "lr"]
