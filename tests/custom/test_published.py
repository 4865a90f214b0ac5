"""Optimizers in the shapes that people publish are run as they are meant, or get no verdict."""

import prodigyopt
import pytest
import pytorch_optimizer
import schedulefree
import torch
from support import assert_same_run, jobs_of, runs_in, task_of

import bsbench
from bsbench.comparison.parse import parse_comparison
from bsbench.config.compose import Composer
from bsbench.seeds import derive_seed, seed_all
from bsbench.tasks.base import Shard

MINE = """
import torch
from torch.optim import SGD, AdamW, Optimizer

class InGroups(AdamW):
    def __init__(self, param_groups):
        super().__init__(param_groups, lr=1e-5)

class Marked(AdamW):
    def __init__(self, param_groups):
        for group in param_groups:
            group.setdefault("lr", 0.02 if group["use_muon"] else 4e-4)
        super().__init__(param_groups, weight_decay=0.0)

class OtherName(SGD):
    def __init__(self, params, learning_rate=1e-5):
        super().__init__(params, learning_rate)

class NoneByDefault(Optimizer):
    def __init__(self, params, lr=None):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            w -= (self.param_groups[0]["lr"] or 1e-5) * w.grad

class Deaf(NoneByDefault):
    def __init__(self, params, lr=1e-3):
        super().__init__(params, lr)

    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            w -= 1e-4 * w.grad

class Curved(SGD):
    calls = ()

    def update_hessian(self):
        self.calls += (self.param_groups[0]["params"][0].grad.norm().item(),)

    def diagnostics(self):
        return {"calls": len(self.calls), "last_norm": self.calls[-1] if self.calls else 0}

class CallsItself(Curved):
    def step(self):
        self.update_hessian()

class Gathers(SGD):
    def step(self):
        super().step()
        for w in self.param_groups[0]["params"]:
            torch.distributed.all_gather([w.data] * torch.distributed.get_world_size(), w.data)

class Asserts(SGD):
    def step(self):
        assert all(w.ndim >= 2 for w in self.param_groups[0]["params"])
        super().step()

class OwnGroups(SGD):
    def __init__(self, named_parameters, lr=0.1, weight_decay=0.0):
        groups = [{"params": w, "name": name.lower()} for name, w in named_parameters]
        super().__init__(groups, lr, weight_decay=weight_decay)

def two(model, lr=0.1):
    weights = list(model.parameters())
    return SGD(weights[:2], lr, momentum=0.9), SGD(weights[2:], lr, momentum=0.9)

class Averaged(AdamW):
    def train(self): ...
    def eval(self): ...

class InDoubt(Averaged):
    def step(self):
        super().step()

class Decays(AdamW):
    def __init__(self, params, lr=1e-3, weight_decay=0.3):
        super().__init__(params, lr, weight_decay=weight_decay)
"""
SHORT = "trainer.steps=10 trainer.eval_every=5 model.hidden=[16,16]"
COMPARE = "dataset=digits model.hidden=[16] trainer.steps=10 compare.seeds=3 compare.trials=3"


@pytest.fixture(autouse=True)
def own_files(write_code):
    write_code(mine=MINE)


def assert_same_weights(one, other):
    torch.testing.assert_close(one.checkpoint["model"], other.checkpoint["model"])


def candidate(name, more=""):
    words = f"optimizer={name},adamw {COMPARE} {more}".split()
    return next(iter(parse_comparison(Composer(), words).tasks[0].candidates.values()))


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ("InGroups +optimizer.betas=[0.5,0.9]", "adamw optimizer.betas=[0.5,0.9]"),
        ("InGroups optimizer.weight_decay=0.5", "adamw optimizer.weight_decay=0.5"),
        ("Marked optimizer.auxiliary_lr_ratio=1", "adamw optimizer.weight_decay=0"),
        ("OtherName", "sgd"),
        ("NoneByDefault", "sgd"),
        ("Gathers", "sgd"),
        ("two", "sgdm"),
        ("Averaged", "adamw"),
        ("InDoubt", "adamw"),
        ("InDoubt optimizer.takes_schedule=false", "adamw scheduler=constant"),
        ("OwnGroups DECAY", "sgd DECAY"),
        ("InGroups DECAY", "adamw DECAY"),
    ],
)
def test_it_trains_as_our_optimizer_with_the_same_mathematics(bench, theirs, ours):
    decay = "optimizer.weight_decay=0.5 optimizer.decay_on=matrices"
    lines = (f"optimizer={name} optimizer.lr=0.03 {SHORT}" for name in (f"mine.{theirs}", ours))
    assert_same_weights(*(bench.train(line.replace("DECAY", decay)) for line in lines))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def test_rates_in_groups_keep_their_authors_ratio(bench):
    said = bench(f"train optimizer=mine.Marked optimizer.lr=0.01 {SHORT}").err
    assert "Marked runs with lr 0.01 and 0.0002, weight decay 0 and the step schedule." in said


@pytest.mark.parametrize(
    "name, space",
    [
        ("mine.InGroups", {"betas", "weight_decay"}),
        ("mine.Marked", {"betas", "weight_decay", "auxiliary_lr_ratio"}),
        ("mine.OtherName", set()),
        ("mine.NoneByDefault", set()),
        ("mine.Averaged", {"betas", "weight_decay"}),
        ("mine.InDoubt", {"betas", "weight_decay", "takes_schedule"}),
        ("schedulefree.AdamWScheduleFreeClosure", {"betas", "weight_decay"}),
        ("ademamix", {"betas", "weight_decay", "alpha"}),
    ],
)
def test_the_rate_is_found_and_what_is_open_is_tuned(name, space):
    found = candidate(name)
    assert found.rate == "lr" and set(found.space) == space


def test_a_rate_that_does_nothing_or_is_not_found_gets_no_verdict(bench):
    result = bench(f"compare optimizer=mine.Deaf,mine.InDoubt,adamw {COMPARE} compare.trials=5")
    assert "its rate has no effect, so there is no verdict" in result.out
    comparison = bsbench.load_comparison()
    assert comparison.table.verdict[0] == "unclear"
    assert set(comparison.choices.query("optimizer == 'InDoubt'").takes_schedule) <= {True, False}
    trials = bsbench.load_runs().query("optimizer == 'InDoubt'")
    assert set(trials["scheduler.name"]) == {"cosine", "constant"}


def test_a_method_for_the_loop_is_asked_for_and_then_called_on_a_fresh_gradient(bench):
    line = f"optimizer=mine.Curved {SHORT} optimizer.lr=0.1 trainer.eval_every=1"
    assert "'optimizer.call_every={update_hessian:10}'" in bench.refusal(f"train {line}")
    assert "Did you mean update_hessian?" in bench.refusal(
        f"train {line} optimizer.call_every={{update_hesian:1}}"
    )
    for way in "optimizer.call_every={update_hessian:4}", "+optimizer.call_every.update_hessian=4":
        log = bench.train(f"{line} {way}").metrics
        assert list(log.calls) == [1] * 4 + [2] * 4 + [3] * 2
        assert log.last_norm.nunique() == 3 and (log.last_norm < log.grad_norm.max()).all()
    assert bench.train(f"{line} optimizer.call_every={{update_hessian:0}}").summary["calls"] == 0
    assert bench.train(f"optimizer=mine.CallsItself {SHORT}").summary["calls"] == 10


def test_a_bare_assertion_on_matrices_names_its_line_and_the_key(bench):
    advice = bench.refusal(f"train optimizer=mine.Asserts {SHORT}")
    assert "assert all(w.ndim >= 2" in advice and "optimizer.matrices_only=true" in advice
    bench.train(f"optimizer=mine.Asserts {SHORT} optimizer.matrices_only=true")


WRAPPER = "schedulefree.ScheduleFreeWrapper +optimizer.base=torch.optim.SGD optimizer.lr=0.01"


@pytest.mark.parametrize("name", ["mine.two", "mine.Marked", WRAPPER])
def test_it_resumes_exactly(bench, cut, name):
    cut(line := f"optimizer={name} {SHORT}", 1, "cut")
    assert "Resuming after" in bench(f"train {line} output_dir=cut").err
    assert_same_run(*runs_in("cut"), bench.train(line))


@pytest.mark.parametrize("name", [WRAPPER, "schedulefree.AdamWScheduleFreeClosure"])
def test_what_is_named_schedule_free_gets_no_schedule(bench, name):
    assert bench.train(f"optimizer={name} {SHORT}").metrics.lr.nunique() == 1


def test_a_wrapper_s_tuned_settings_reach_the_optimizer_inside(bench):
    line = f"optimizer.lr=0.01 {SHORT}"
    wrapper = "pytorch_optimizer.Lookahead +optimizer.optimizer=torch.optim.Adam +optimizer.k=99"
    assert_same_weights(
        bench.train(f"optimizer={wrapper} +optimizer.betas=[0.5,0.9] {line}"),
        bench.train(f"optimizer=adam optimizer.betas=[0.5,0.9] {line}"),
    )


def test_sam_keeps_batch_norm_s_statistics_from_the_first_pass(bench):
    line = "dataset=digits model=resnet8 trainer.steps=1 optimizer.lr=0.1"
    sam = "pytorch_optimizer.SAM +optimizer.base_optimizer=torch.optim.SGD +optimizer.rho=2"
    states = [
        bench.train(f"{line} optimizer={name}").checkpoint["model"]
        for name in (f"{sam} optimizer.closure=true", "sgd")
    ]
    statistics = [{k: v for k, v in state.items() if "running" in k} for state in states]
    torch.testing.assert_close(*statistics)
    assert not torch.allclose(states[0]["0.weight"], states[1]["0.weight"])


def test_train_and_compare_both_keep_a_class_s_own_decay(bench):
    assert "weight decay 0.3 " in bench(f"train optimizer=mine.Decays {SHORT}").err
    assert (
        "weight decay 0 "
        in bench(f"train optimizer=mine.Decays {SHORT} optimizer.weight_decay=0").err
    )
    assert "weight_decay: 0.3" in bench("train optimizer=mine.Decays dataset=cifar10 -c job").out
    assert candidate("mine.Decays").job.config.optimizer.weight_decay == 0.3


def test_an_argument_is_for_the_user_s_class_and_not_for_a_preset():
    jobs = jobs_of("optimizer=mine.Decays,lion,adam +optimizer.tau=3 optimizer.closure=true")
    assert [job.config.optimizer.closure for job in jobs[:2]] == [True, False]
    assert ["tau" in job.config.plain()["optimizer"] for job in jobs] == [True, False, False]
    assert candidate("lion", "+optimizer.betas=[0.5,0.6]").pinned == {"betas"}


BY_HAND = {
    "soap": pytorch_optimizer.SOAP,
    "schedulefree": schedulefree.AdamWScheduleFree,
    "prodigy": prodigyopt.Prodigy,
    "lion": pytorch_optimizer.Lion,
    "ademamix": lambda w: pytorch_optimizer.AdEMAMix(w, weight_decouple=True, t_alpha_beta3=12),
    "mars": lambda weights: pytorch_optimizer.MARS(weights, optimize_1d=True),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_preset_equals_its_package_used_by_hand(bench, name):
    line = f"optimizer={name} scheduler=constant trainer.epochs=1 model.hidden=[16]"
    run, task = bench.train(line), task_of(line)
    seed_all(derive_seed(0, "weights"))
    model = task.model(0)
    optimizer = BY_HAND[name](model.parameters())
    getattr(optimizer, "train", dict)()
    for batch in task.splits["train"].batches(128, Shard(), derive_seed(0, "epoch", 1)):
        images, labels = batch.pieces[0].data
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    getattr(optimizer, "eval", dict)()
    assert run.summary["optimizer"] == name
    torch.testing.assert_close(run.checkpoint["model"], model.state_dict())
