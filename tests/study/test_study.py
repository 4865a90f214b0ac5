import numpy as np
import pytest
import torch
from support import BOUNDS, CPU, assert_same_run, config_of

from bsbench.data.catalog import source_for
from bsbench.data.folds import stratified_folds, study_folds
from bsbench.data.sources import Source
from bsbench.models.mlp import nguyen_widrow
from bsbench.study.blocks import Blocks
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


def test_held_out_outlier_and_constant_column_change_nothing(monkeypatch):
    config = config_of("dataset=iris optimizer=mpr+")
    iris = source_for(config)
    features = np.column_stack([iris.arrays["features"], np.full(150, 3.0)])
    [member] = study_folds(config, iris.arrays["labels"], range(1))
    spoiled = features.copy()
    spoiled[member.rows["test"][0]] = 1e9
    results = []
    for table in features, spoiled:
        source = Source(iris.arrays | {"features": table}, 3)
        monkeypatch.setattr("bsbench.tasks.base.source_for", lambda _, source=source: source)
        results += filter(None, Blocks(config, range(1), {}).results())
    assert results[0].networks[0]["status"] == "goal_met"
    torch.testing.assert_close(results[0].models, results[1].models, rtol=0, atol=0)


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
