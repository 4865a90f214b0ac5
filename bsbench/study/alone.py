"""Training a table's networks one at a time, in the ordinary epoch loop."""

from collections.abc import Callable

import torch

from bsbench import interrupts
from bsbench.config.schema import CgConfig, Config, Mlp, TableData, UciData
from bsbench.data.encoding import fold_dataset
from bsbench.data.sources import Source
from bsbench.study.curve import Curve
from bsbench.study.ledger import Trained, network_row
from bsbench.study.starts import Member, nguyen_widrow
from bsbench.training.checkpoint import State
from bsbench.training.loop import Row, Training
from bsbench.training.network import Network, initial_model
from bsbench.training.world import World


def member_network(config: Config, source: Source, member: Member, world: World) -> Network:
    assert isinstance(config.dataset, TableData)
    data = fold_dataset(source, member.rows, config.dataset, world.device)
    model = initial_model(config, data, member.seed)
    if isinstance(config.dataset, UciData):
        model.double()
        if isinstance(config.model, Mlp):
            widths = [*data.input_shape, *config.model.hidden, data.classes]
            [weights] = nguyen_widrow(widths, [member.seed])
            torch.nn.utils.vector_to_parameters(torch.from_numpy(weights), model.parameters())
    return Network(model, config, data, world)


def train_alone(
    config: Config,
    network: Network,
    member: Member,
    saved: State,
    save: Callable[[State], None],
    on_epoch: Callable[[Row], None],
) -> Trained:
    training = Training(network, config, member.seed, saved)
    training.run(save, interrupts.check, on_epoch)
    if training.stop_reason == "diverged":
        return Trained([{"status": "diverged"}], Curve(0, {}), [])
    history = [dict(row, training=1) for row in training.history]
    for row in history:
        del row["epoch"]
        if config.trainer.error_goal and not isinstance(config.optimizer, CgConfig):
            row["gradient_passes"] += 1  # as in a block: the pass that finds the goal met counts
    seconds = sum(row["seconds"] for row in history)
    result = network_row(member, str(training.stop_reason), len(history), history[-1], seconds)
    models = [training.state()["model"]] if member.simulation == 0 else []
    return Trained([result], Curve.from_sums(1, history), models)
