import numpy as np
import pandas as pd
import pytest
import torch
from support import BOUNDS, CG, CPU, OPTIMIZERS, assert_same_run, config_of
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from bsbench.data.catalog import source_for
from bsbench.data.folds import stratified_folds, study_folds
from bsbench.data.sources import Source
from bsbench.models.mlp import mlp, nguyen_widrow
from bsbench.study.block import Block
from bsbench.study.block_training import train_block
from bsbench.study.curve import Curve
from bsbench.tasks.tables import TableTask

SPOILS_THE_THIRD = """
import torch

class Spoiler(torch.optim.SGD):
    steps = 0

    def step(self):
        Spoiler.steps += 1
        if Spoiler.steps > 4:
            self.param_groups[0]["params"][0].data.fill_(float("nan"))
"""


def test_rare_classes_are_each_tested_once_and_spread_evenly():
    labels = np.random.default_rng(0).permutation(np.repeat(range(4), [40, 20, 2, 1]))
    folds = stratified_folds(labels, config_of("dataset=iris").dataset, seed=0, simulation=0)
    assert sorted(np.concatenate([fold["test"] for fold in folds])) == list(range(63))
    for fold in folds:
        assert sorted([*fold["train"], *fold["test"]]) == list(range(63))
        assert np.bincount(labels[fold["test"]])[:2].tolist() == [4, 2]


def test_validation_rows_come_from_the_training_fold():
    labels = np.repeat(range(3), 50)
    fold = stratified_folds(
        labels, config_of("dataset=iris dataset.val_fraction=0.2").dataset, 0, 0
    )[0]
    assert sorted(np.concatenate(list(fold.values()))) == list(range(150))
    assert np.bincount(labels[fold["val"]]).tolist() == [9, 9, 9]


def test_start_depends_on_seed_simulation_and_fold_alone():
    def starts(line, numbers):
        found = study_folds(config_of(f"dataset=iris {line}"), np.repeat(range(3), 50), numbers)
        return [(member.seed, member.rows["test"].tolist()) for member in found]

    all_of_them = starts("optimizer=pr simulations=3", range(30))
    assert starts("optimizer=adam simulations=9", range(13, 25)) == all_of_them[13:25]
    assert len(set(map(repr, all_of_them + starts("seed=1", range(30))))) == 60


def test_nguyen_widrow_lengths():
    [weights] = nguyen_widrow([4, 7, 3], [5])
    for matrix, bias, length in [
        (weights[:28].reshape(7, 4), weights[28:35], 0.7 * 7 ** (1 / 4)),
        (weights[35:56].reshape(3, 7), weights[56:], 0.7 * 3 ** (1 / 7)),
    ]:
        np.testing.assert_allclose(np.linalg.norm(matrix, axis=1), length)
        assert 0 < np.abs(bias).max() <= length


@pytest.mark.parametrize("hidden", [[], [5], [4, 3]])
def test_block_equals_autograd(hidden):
    config = config_of("dataset=ecoli dataset.val_fraction=0.1")
    source = source_for(config)
    team = list(study_folds(config, source.arrays["labels"], range(5)))
    block = Block(source, team, hidden)
    block.chunk = 2
    chosen = np.array([0, 2, 3])
    weights = torch.from_numpy(nguyen_widrow(block.widths, chosen.tolist()))
    scores, gradients = block.evaluate(chosen, weights)

    features, labels = (torch.from_numpy(source.arrays[key]) for key in ("features", "labels"))
    for place, network in enumerate(chosen):
        rows, expected = team[network].rows, {}
        low, high = features[rows["train"]].aminmax(dim=0)
        scaled = torch.where(high > low, 2 * (features - low) / (high - low) - 1, 0)
        model = mlp(7, 8, hidden, "logistic").double()
        vector_to_parameters(weights[place], model.parameters())
        for split, index in rows.items():
            outputs = model(scaled[index]).sigmoid()
            expected[f"{split}_loss"] = (outputs - torch.eye(8)[labels[index]]).square().mean()
            expected[f"{split}_accuracy"] = (outputs.argmax(1) == labels[index]).double().mean()
        np.testing.assert_allclose(scores[place], [expected[c].item() for c in block.columns])
        gradient = torch.autograd.grad(expected["train_loss"], list(model.parameters()))
        torch.testing.assert_close(
            gradients[place], parameters_to_vector(gradient), rtol=0, atol=1e-14
        )


def test_held_out_outlier_and_constant_column_change_nothing():
    config = config_of("dataset=iris optimizer=mpr+")
    iris = source_for(config)
    features = np.column_stack([iris.arrays["features"], np.full(150, 3.0)])
    [member] = study_folds(config, iris.arrays["labels"], range(1))
    spoiled = features.copy()
    spoiled[member.rows["test"][0]] = 1e9
    sources = [Source(iris.arrays | {"features": f}, 3) for f in (features, spoiled)]
    clean, other = (train_block(config, source, range(1)) for source in sources)
    assert clean.networks[0]["status"] == "goal_met"
    torch.testing.assert_close(clean.models, other.models, rtol=0, atol=0)
    one, two = (TableTask(config, CPU, member.rows) for _ in sources)
    one.features, two.features = features, spoiled
    assert torch.equal(one.splits["train"].features, two.splits["train"].features)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_network_trains_in_a_block_as_it_does_alone(bench, optimizer, monkeypatch):
    line = f"dataset=iris dataset.folds=3 optimizer={optimizer} optimizer.weight_decay=1e-4"
    line += " trainer.epochs=8 trainer.error_goal=0.1" if optimizer in CG else " trainer.epochs=30"
    if optimizer == "bsadam":
        line += " optimizer.min_lr=1 optimizer.max_lr=10 trainer.error_goal=0.1"
    together = bench.train(line)
    monkeypatch.setattr("bsbench.study.run.can_train_in_blocks", lambda _: False)
    alone = bench.train(line)
    pd.testing.assert_frame_equal(together.simulations, alone.simulations, rtol=1e-7)
    columns = [name for name in alone.metrics if not name.startswith("rate_q")]  # those are pooled
    pd.testing.assert_frame_equal(together.metrics[columns], alone.metrics[columns], rtol=1e-6)
    torch.testing.assert_close(together.checkpoint["models"], alone.checkpoint["models"])


def test_iris_study(bench):
    run = bench.train("dataset=iris optimizer=mpr+ simulations=3 dataset.block_size=12")
    table, summary = run.simulations, run.summary
    assert list(zip(table.simulation, table.fold, strict=True)) == list(np.ndindex(3, 10))
    assert (table.status == "goal_met").all() and (table.train_error <= 0.01).all()
    assert (table.restarts == 0).all() and (table.evaluations > table.iterations).all()
    assert summary["test_accuracy"] == pytest.approx(table.test_accuracy.mean())
    assert summary["test_accuracy"] > 0.93
    assert (summary["success_rate"], summary["rows"], summary["parameters"]) == (1, 150, 59)
    assert len(run.metrics) == table.iterations.max()


def test_results_do_not_depend_on_the_cores(bench):
    line = "dataset=ecoli optimizer=pr simulations=6 dataset.block_size=10"
    on_one = bench.train(line)
    torch.set_num_threads(3)
    assert_same_run(on_one, bench.train(line))
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("table", ["iris", "sonar"])
def test_bsadam_finds_its_bounds_on_a_table(bench, table):
    assert bench.train(f"dataset={table}").summary["success_rate"] == 1


def test_minibatches_on_a_table(bench):
    run = bench.train(f"dataset=sonar {BOUNDS} trainer.batch_size=16 trainer.epochs=3")
    assert run.simulations.status.tolist() == ["max_iterations"] * 3


def test_one_diverged_network_makes_the_run_diverged(bench):
    run = bench.train("dataset=iris optimizer=sgd optimizer.lr=1e200 optimizer.weight_decay=1")
    assert run.summary["status"] == "diverged" and "test_accuracy" not in run.summary


def test_a_late_divergence_has_its_row_and_leaves_no_mean(bench, write_code):
    write_code(mine=SPOILS_THE_THIRD)
    line = "dataset=iris optimizer=mine.Spoiler trainer.epochs=2"
    run = bench.train(line, "out")
    assert run.simulations.status.tolist() == ["max_iterations"] * 2 + ["diverged"]
    assert run.simulations.test_accuracy.isna().tolist() == [False, False, True]
    assert run.summary["status"] == "diverged" and run.summary["success_rate"] is None
    assert not [key for key in run.summary if key.endswith(("_accuracy", "_loss"))]


def test_without_folds_one_network_is_tested_on_a_fixed_fifth(bench):
    line = "dataset=iris dataset.folds=null optimizer=mpr+"
    assert bench.train(line).summary["test_rows"] == 30
    one, other = (TableTask(config_of(f"{line} seed={seed}"), CPU) for seed in range(2))
    assert one.rows["test"].tolist() == other.rows["test"].tolist()
    assert np.bincount(one.labels[one.rows["test"]]).tolist() == [10] * 3


def test_means_over_networks_of_unequal_length():
    short = Curve.from_sums(1, [{"test_loss": 4, "lr": 1, "seconds": 2, "training": 1}])
    long = Curve.from_sums(
        1, [{"test_loss": n, "lr": 3, "seconds": 2, "training": 1} for n in (2, 1)]
    )
    assert (short + long).means() == [
        {"epoch": 1, "test_loss": 3, "lr": 2, "seconds": 2, "training": 1},
        {"epoch": 2, "test_loss": 2.5, "lr": 3, "seconds": 1, "training": 0.5},
    ]
