"""A model on its device, and the losses and scores that it gives."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bsbench import interrupts
from bsbench.config.schema import AnyModel, Cnn, Config, CustomModel, Lstm, Mlp
from bsbench.custom.build import check_outputs, custom_model
from bsbench.data.batches import Batch, Shard, Split
from bsbench.data.splits import Dataset
from bsbench.models.cnn import cnn
from bsbench.models.densenet import densenet121
from bsbench.models.lstm import LanguageModel, forget_context
from bsbench.models.mlp import mlp
from bsbench.models.resnet import resnet34
from bsbench.seeds import derive_seed
from bsbench.training.world import World


def build_model(config: AnyModel, input_shape: tuple[int, ...], classes: int) -> nn.Module:
    if isinstance(config, CustomModel):
        return custom_model(config, input_shape, classes)
    if isinstance(config, Mlp):
        return mlp(math.prod(input_shape), classes, config.hidden, config.activation)
    if isinstance(config, Cnn):
        return cnn(input_shape, classes, config.filters)
    if isinstance(config, Lstm):
        return LanguageModel(classes, config.units, config.layers, config.dropout)
    if config.name == "densenet121":
        return densenet121(input_shape[0], classes)
    return resnet34(input_shape[0], classes, gated=config.name == "senet34")


def initial_model(config: Config, data: Dataset, seed: int) -> nn.Module:
    """Built on the CPU, so that a seed gives the same weights on every device."""
    torch.manual_seed(derive_seed(seed, "weights"))
    model = build_model(config.model, data.input_shape, data.classes)
    if isinstance(config.model, CustomModel):
        inputs, targets, _ = next(data.splits["train"].batches(2, Shard()))
        inputs = inputs.float() if inputs.is_floating_point() else inputs
        check_outputs(model, inputs.cpu(), len(targets), data.classes)
    return model


class Tally:
    """Sums over a pass, kept on the device so that no step waits for the host."""

    def __init__(self, data: Dataset, world: World) -> None:
        self.metric, self.world = data.metric, world
        self.sums = torch.zeros(2, dtype=world.sum_dtype, device=world.device)
        self.loss, self.correct = self.sums

    def add(self, loss: Tensor, logits: Tensor, targets: Tensor) -> None:
        self.loss.add_(loss.detach())
        if self.metric == "accuracy":
            self.correct.add_(logits.argmax(1).eq(targets).sum())

    def means(self, split_name: str, targets: int) -> dict[str, float]:
        loss, accuracy = (self.world.add_up(self.sums.clone()) / targets).tolist()
        score = accuracy if self.metric == "accuracy" else perplexity(loss)
        return {f"{split_name}_loss": loss, f"{split_name}_{self.metric}": score}


def perplexity(mean_loss: float) -> float:
    try:
        return math.exp(mean_loss)
    except OverflowError:
        return math.inf


@contextmanager
def _lone_example(model: nn.Module) -> Iterator[None]:
    """BatchNorm refuses one value per channel. Use its running statistics rather than drop it."""

    def choose_mode(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        norm.train(inputs[0].numel() > inputs[0].shape[1])

    local = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, local) and module.training:
                undo.enter_context(module.register_forward_pre_hook(choose_mode))
                undo.callback(module.train)
        yield


class Network:
    def __init__(self, model: nn.Module, config: Config, data: Dataset, world: World) -> None:
        if world.size > 1 and world.device.type == "cuda":
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        self.model = model.to(world.device)
        for module in model.modules():
            if isinstance(module, nn.Conv2d) and not isinstance(config.model, CustomModel):
                module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.data, self.world, self.trainer = data, world, config.trainer
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.train_split = data.splits["train"]
        self.batch_size = config.trainer.batch_size or self.train_split.targets

    def training_module(self, average_gradients: bool) -> Callable[[Tensor], Tensor]:
        module = self.model
        if average_gradients and self.world.size > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first step, which would change the order of a resumed run's sums.
            module = DistributedDataParallel(module, find_unused_parameters=True)
        if not self.trainer.compile:
            return module
        # Static shapes: the short last batch gets a graph of its own instead of slowing the rest.
        # Gradients that add up over several backward passes rule CUDA graphs out.
        graphs = self.world.device.type == "cuda" and average_gradients
        return torch.compile(module, dynamic=False, mode="reduce-overhead" if graphs else None)

    def score(self, module: Callable[[Tensor], Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss and the logits of this rank's part of a batch."""
        with _lone_example(self.model) if len(batch.targets) == 1 else nullcontext():
            if self.trainer.precision == "bf16":
                with torch.autocast(self.world.device.type, torch.bfloat16):
                    logits = module(batch.inputs).float()
            else:
                logits = module(batch.inputs)
        return self.data.summed_loss(logits, batch.targets), logits

    @torch.no_grad()
    def evaluate(self, name: str, split: Split) -> dict[str, float]:
        self.model.eval()
        forget_context(self.model)
        tally = Tally(self.data, self.world)
        for batch in split.batches(self.data.evaluation_batch, self.world.shard):
            interrupts.check()
            if len(batch.targets):
                tally.add(*self.score(self.model, batch), batch.targets)
        return tally.means(name, split.targets)
