"""Which weights decay, and which Muon takes."""

import copy

import pytest
import torch
from support import BOUNDS, CPU, task_of
from torch import nn

from bsbench.training.methods import build_method
from bsbench.training.objective import Objective
from bsbench.training.parameters import Parameters
from bsbench.training.world import World


def hidden_names(parameters):
    hidden = set(map(id, parameters.hidden_and_rest()[0]))
    return [name for name, weight in parameters.named if id(weight) in hidden]


@pytest.mark.parametrize("tied", ["true", "false"])
def test_embeddings_and_the_output_layer_are_not_hidden(toy_ptb, tied):
    def hidden(line):
        return hidden_names(Objective(task_of(line), 0, World(CPU)).parameters)

    assert hidden(f"model=transformer model.layers=1 model.tied={tied}") == [
        f"blocks.0.{name}.weight"
        for name in ("query_key_value", "attention_out", "mlp_in", "mlp_out")
    ]
    assert hidden(f"{toy_ptb} model.layers=1") == ["lstm.weight_ih_l0", "lstm.weight_hh_l0"]
    assert hidden("model=cnn") == ["0.weight"]


def test_the_output_layer_is_the_last_to_be_used_not_declared():
    model = nn.ModuleDict({"head": nn.Linear(3, 2), "body": nn.Linear(4, 3)})
    parameters = Parameters(model, lambda: model["head"](model["body"](torch.ones(4))))
    assert hidden_names(parameters) == ["body.weight"]


def test_muon_equals_torchs_on_flattened_convolutions_beside_adamw():
    task = task_of(
        "dataset=digits model=resnet8 optimizer=muon optimizer.lr=0.01 scheduler=constant"
    )
    method = build_method(task, task.config, 0, World(CPU))
    model, start = method.objective.model, copy.deepcopy(method.objective.model)
    method.step(0)
    for before, after in zip(start.parameters(), model.parameters(), strict=True):
        shape = (len(before), -1) if before.ndim == 4 else before.shape
        weight = nn.Parameter(before.detach().reshape(shape).clone())
        weight.grad, options = after.grad.reshape(shape), {"lr": 0.01, "weight_decay": 0.01}
        if before.ndim == 4:
            torch.optim.Muon([weight], adjust_lr_fn="match_rms_adamw", **options).step()
        else:
            torch.optim.AdamW([weight], **options).step()
        # Muon works in bfloat16, where the order of the columns shows.
        step = (weight - before.reshape(shape)).norm()
        assert (after.reshape(shape) - weight).norm() < 0.1 * step


@pytest.mark.parametrize(
    "optimizer", ["optimizer=adamw", BOUNDS, "optimizer=muon", "optimizer=torch.optim.NAdam"]
)
def test_decay_on_matrices_spares_the_biases(bench, optimizer):
    def after_a_step(more):
        return bench.train(f"{optimizer} trainer.steps=1 {more}").checkpoint["model"]

    none, spared, everything = (
        after_a_step(f"optimizer.weight_decay={decay} optimizer.decay_on={where}")
        for decay, where in [(0, "all"), (0.5, "matrices"), (0.5, "all")]
    )
    for name, weight in spared.items():
        same, other = (none, everything) if "bias" in name else (everything, none)
        assert torch.equal(weight, same[name]) and not torch.equal(weight, other[name])
