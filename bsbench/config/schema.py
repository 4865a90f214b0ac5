"""The type, range, meaning and role of every setting. The values themselves are in conf/."""

from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)


class Role(Enum):
    """What a setting is to a run. A field without a role has that of its section."""

    TASK = auto()  # the problem and its budget: runs are compared only if they agree in it
    METHOD = auto()  # how it is solved: a report shows every difference
    READING = auto()  # how a file is read, which shows in the data's fingerprint
    NEITHER = auto()  # it changes no number


TASK, METHOD, READING, NEITHER = Role
# For a key that the first release lacks. At its default it is left out of a run's identity, so
# that stored runs keep their names.
ADDED = "added"
CONJUGATE_GRADIENT = ("pr", "pr+", "mpr+")  # no class of the user's can take these names
MAX_UNITS_IN_BLOCKS = 256  # a larger network gains more from torch's threads

Share = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[list[Share], Field(min_length=2, max_length=2)]
Location = Annotated[Path, Field(strict=False), NEITHER]
Columns = Annotated[list[str | int], READING]
DecayOn = Annotated[Literal["all", "matrices"], ADDED]  # matrices: not biases or norms
# For `compare`: more settings to tune, each with a list of values or with `interval(LOW,HIGH)`.
Search = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)] | str], NEITHER]
Encoding = Annotated[str | None, READING, ADDED]  # of a user's text file; null: detected
Command = Literal["train", "lr-range-test"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Data(Section):
    task: ClassVar[str]  # a key of `bsbench.tasks.TASKS`
    models: ClassVar[tuple[str, ...]]  # ours that can be trained on it

    limit_train: PositiveInt | None  # use only so many examples (tokens for text)
    limit_test: PositiveInt | None  # likewise, for the test split and a text's validation split
    val_fraction: Share  # this share of the training data is held out for tuning


class ImageData(Data):
    task = "images"
    models = "mlp", "cnn", "resnet34", "densenet121", "senet34", "resnet8", "autoencoder"

    mean: list[float] | None  # per channel, for pixels in [0, 1]; null: from the training split
    deviation: list[PositiveFloat] | None
    augment: bool  # pad, crop at random and flip


class ImageFolderData(ImageData):
    name: Literal["image_folder"]
    path: Location  # a subfolder per class, perhaps inside train/ and test/; or a .npz file
    size: Annotated[int, Field(ge=8)]  # images are scaled and centre-cropped to this many pixels


class KnownImageData(ImageData):
    name: Literal["digits", "mnist", "cifar10", "cifar100"]
    path: Annotated[Location | None, NEITHER] = None  # CIFAR only: other files in its format

    @model_validator(mode="after")
    def _path_has_a_reader(self) -> Self:
        if self.path and self.name in ("digits", "mnist"):
            raise ValueError(f"dataset={self.name} takes no dataset.path; use data_dir")
        return self


class TextData(Data):
    task = "text"
    models = "lstm", "transformer"

    window: PositiveInt  # steps of backpropagation through time, or a transformer's context
    tokens: Annotated[Literal["word", "char"], ADDED] = "word"
    limit_train: Annotated[int, Field(ge=2)] | None
    limit_test: Annotated[int, Field(ge=2)] | None


class PtbData(TextData):
    name: Literal["ptb"]


class OwnTextData(TextData):
    name: Literal["text"]
    path: Location  # one file, or a folder with a file or shards for each split
    # If the training text has no <unk>, its rarest words stand in for unseen ones.
    rare_as_unk: Annotated[bool, READING, ADDED] = True
    encoding: Encoding = None
    field: Annotated[str | int | None, READING, ADDED] = None  # in JSON Lines; null: "text"
    # Of a .bin file that has no header; null: 2, unless the file looks otherwise.
    token_bytes: Annotated[Literal[1, 2, 4, 8] | None, READING, ADDED] = None
    # For an array of tokens; null: its highest token plus one.
    vocabulary: Annotated[Annotated[int, Field(ge=2, le=1_000_000)] | None, ADDED] = None


class TableData(Data):
    task = "table"
    models = ("mlp",)

    # The k of k-fold cross-validation. With null, one network is tested on a fixed fifth.
    folds: Annotated[int, Field(ge=2)] | None


class UciData(TableData):
    name: Literal["iris", "diabetes", "sonar", "yeast", "ecoli"]
    block_size: PositiveInt  # the most networks that are trained together


class CsvData(TableData):
    """A column goes by its name, or by its number from 1."""

    name: Literal["csv"]
    path: Location
    target: Annotated[str | int | None, READING] = None  # the column to predict; null: the last
    # null: regress on a continuous column, if `target` names it.
    regression: Annotated[bool | None, READING, ADDED] = None
    ignore: Columns = []  # columns to leave out
    keep: Columns = []  # columns to use although they look like IDs, or like the target
    categorical: Columns = []  # columns of numbers that stand for categories
    missing: Annotated[list[str | int | float], READING] = []  # more ways to write a missing value
    skip_lines: Annotated[list[PositiveInt], READING] = []
    skip_unlabelled: Annotated[bool, READING, ADDED] = False  # leave out rows that lack the target
    # Whether classes that differ only in case or a final full stop are one; null: ask.
    merge_classes: Annotated[bool | None, READING, ADDED] = None
    merge_categories: Annotated[bool | None, READING, ADDED] = None  # the same, in the features
    sheet: Annotated[str | int | None, READING, ADDED] = None  # of a workbook that has several
    encoding: Encoding = None
    header: Annotated[bool | None, READING] = None  # null, like the next two: as the file suggests
    delimiter: Annotated[Annotated[str, Field(pattern=r"^(tab|space|[^\"])$")] | None, READING] = (
        None
    )
    decimal: Annotated[Literal["point", "comma"] | None, READING] = None

    @field_validator("ignore", "keep", "categorical", "missing", "skip_lines", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


class TaskData(Data):
    """The data comes from the user's task."""

    task = "user"
    models = ("task",)

    name: Literal["task"]


class Custom(Section):
    """The user's own class. Keys that we do not know are its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str  # what folders and reports call it
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        # Hydra's users mark an optimizer as partial, since it still lacks its parameters.
        return {key: value for key, value in (self.model_extra or {}).items() if key != "_partial_"}

    @field_validator("target")
    @classmethod
    def _dotted_name(cls, value: str) -> str:
        if not all(map(str.isidentifier, value.split("."))) or "py" in value.split(".")[1:]:
            raise ValueError(
                f"_target_={value} must be MODULE.CLASS: mine.Lion for Lion in mine.py"
            )
        return value


class CustomModel(Custom):
    pass


class CustomTask(Custom):
    pass


class CustomOptimizer(Custom):
    lr: NonNegativeFloat | None = None  # null, like the next: the class's own default
    weight_decay: NonNegativeFloat | None
    closure: bool = False  # give `step` a closure, although it does not insist on one
    decay_on: DecayOn = "all"
    create_graph: Annotated[bool, ADDED] = False  # it differentiates the gradient
    matrices_only: Annotated[bool, ADDED] = False  # although it does not refuse other weights
    own_schedule: Annotated[bool, NEITHER] = False  # so it gets none of ours, nor a warm-up
    # False: it is schedule-free, and gets only a warm-up. Null: as far as its class shows.
    takes_schedule: Annotated[bool | None, NEITHER] = None
    has_rate: Annotated[bool, NEITHER] = True  # false: it may be judged with no rate tuned
    # Methods to call after the backward pass, each every so many steps, or with 0 never.
    call_every: Annotated[dict[str, NonNegativeInt] | None, ADDED] = None
    # The rate of the Adam beside an optimizer of matrices, over that one's. Null: as it comes.
    auxiliary_lr_ratio: Annotated[PositiveFloat | None, ADDED] = None
    run_length: Annotated[str | None, ADDED] = None  # an argument that gets the number of steps
    search: Annotated[Search | None, NEITHER] = None


class TaskModel(Section):
    """The model comes from the user's task."""

    name: Literal["task"]


class Mlp(Section):
    name: Literal["mlp"]
    hidden: list[PositiveInt]  # units per hidden layer
    activation: Literal["relu", "logistic"]


class Cnn(Section):
    name: Literal["cnn"]
    filters: PositiveInt


class DeepCnn(Section):
    name: Literal["resnet8", "resnet34", "densenet121", "senet34"]


class Lstm(Section):
    name: Literal["lstm"]
    layers: PositiveInt
    units: PositiveInt  # of the embedding and of each layer
    dropout: Share


class Transformer(Section):
    task: ClassVar[str] = "windows"  # in place of its data's usual one

    name: Literal["transformer"]
    layers: PositiveInt
    width: PositiveInt
    heads: PositiveInt
    dropout: Share
    tied: bool  # the output layer shares the embedding's weights

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.heads={self.heads} must divide model.width={self.width}")
        return self


class Autoencoder(Section):
    task: ClassVar[str] = "reconstruction"

    name: Literal["autoencoder"]
    # The encoder's layers, the last being the code; null: MNIST's, shrunk for smaller images.
    hidden: Annotated[list[PositiveInt], Field(min_length=1)] | None


class FirstOrder(Section):
    lr: PositiveFloat
    weight_decay: NonNegativeFloat
    decay_on: DecayOn = "all"
    search: Search = {}

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the arguments for its class."""
        return self.model_dump(exclude={"name", "decay_on", "search"})


class BsadamConfig(FirstOrder):
    name: Literal["bsadam"]
    min_lr: PositiveFloat | None  # null: a thirtieth of max_lr, or both from the range test
    max_lr: PositiveFloat | None
    schedule: Literal["linear", "exponential", "trigonometric"]
    betas: Betas
    eps: PositiveFloat
    fused: bool  # compile the step into one pass over memory

    @model_validator(mode="after")
    def _bounds_in_order(self) -> Self:
        if self.min_lr and self.max_lr and self.min_lr > self.max_lr:
            raise ValueError(
                f"optimizer.min_lr={self.min_lr} must not exceed optimizer.max_lr={self.max_lr}"
            )
        return self


class SgdConfig(FirstOrder):
    name: Literal["sgd", "sgdm", "nesterov"]
    momentum: Share

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.name == "nesterov" and not self.momentum:
            raise ValueError("optimizer=nesterov needs an optimizer.momentum above 0")
        return self


class AdagradConfig(FirstOrder):
    name: Literal["adagrad"]
    eps: PositiveFloat


class RmspropConfig(FirstOrder):
    name: Literal["rmsprop"]
    alpha: Share
    momentum: Share
    eps: PositiveFloat


class AdamConfig(FirstOrder):
    name: Literal["adam", "amsgrad", "adamw"]
    betas: Betas
    eps: PositiveFloat


class MuonConfig(FirstOrder):
    name: Literal["muon"]
    momentum: Share
    betas: Betas  # like the next, of the AdamW that takes all but the hidden matrices
    eps: PositiveFloat


class CgConfig(Section):
    name: Literal["pr", "pr+", "mpr+"]
    c1: Annotated[float, Field(gt=0, lt=1)]  # Wolfe's sufficient decrease
    c2: Annotated[float, Field(gt=0, lt=1)]  # Wolfe's curvature condition
    descent_weight: Annotated[float, Field(gt=0.25)] = 1.0  # MPR+'s C; the others ignore it
    weight_decay: NonNegativeFloat  # added to the objective
    # No iteration starts after so many evaluations of the whole training set.
    max_passes: Annotated[PositiveInt | None, ADDED] = None

    @model_validator(mode="after")
    def _wolfe_constants_in_order(self) -> Self:
        if self.c1 >= self.c2:
            raise ValueError(f"optimizer.c1={self.c1} must be below optimizer.c2={self.c2}")
        return self


class Schedule(Section):
    warmup_epochs: NonNegativeFloat  # the rate rises linearly over so many epochs,
    warmup_steps: Annotated[NonNegativeInt, ADDED] = 0  # or steps

    @model_validator(mode="after")
    def _one_warm_up(self) -> Self:
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("Set scheduler.warmup_epochs or scheduler.warmup_steps, not both")
        return self


class PlainSchedule(Schedule):
    name: Literal["constant", "cosine", "linear", "wsd"]


class StepSchedule(Schedule):
    name: Literal["step"]
    after: Annotated[float, Field(gt=0, le=1)]  # after this share of the budget,
    factor: PositiveFloat  # the rate is multiplied by this


class OneCycleSchedule(Schedule):
    name: Literal["one_cycle"]
    ratio: Annotated[float, Field(ge=1)]  # the peak, optimizer.lr, over the lowest rate


class CustomSchedule(Custom, Schedule):
    """A function from the share of the run that is done to a factor of the rate."""

    model_config = ConfigDict(extra="allow")


class Trainer(Section):
    epochs: PositiveInt | None  # for conjugate gradient, iterations
    steps: Annotated[PositiveInt | None, ADDED] = None  # the budget, in place of epochs
    # Steps between rows of metrics.csv; null: an epoch, or a twentieth of `steps`.
    eval_every: Annotated[PositiveInt | None, ADDED] = None
    # A tuning run need never see the test split, and a final one only at its last step.
    score_test: Annotated[bool | Literal["last"], ADDED] = True
    batch_size: PositiveInt | None  # over all devices; null: a table's whole training fold
    accumulate: Annotated[PositiveInt, METHOD, ADDED] = 1  # pieces per batch, to save memory
    # What these two resolve to on a machine is part of the identity in their place.
    accelerator: Annotated[Literal["auto", "cpu", "cuda", "mps"], NEITHER]
    devices: Annotated[int | Literal["all"], NEITHER]
    precision: Literal["auto", "fp32", "tf32", "bf16"]  # a run stores what auto came to
    # On several GPUs, BatchNorm takes its statistics from the whole batch, and not each its own.
    sync_batch_norm: Annotated[bool, ADDED] = True
    compile: Annotated[bool, METHOD]
    cuda_graphs: Annotated[bool, NEITHER] = True  # replaying a pass changes no number
    clip_norm: Annotated[PositiveFloat | None, METHOD]  # the gradient is scaled down to this norm
    error_goal: PositiveFloat | None  # tables: a network stops at this training loss
    # Processes that load a user's task's data; null: up to four, if it is slow to load.
    workers: Annotated[NonNegativeInt | None, NEITHER] = None
    # The decay of an average of the weights, which is then what is evaluated and saved.
    ema: Annotated[Annotated[float, Field(gt=0, lt=1)] | None, METHOD, ADDED] = None
    # A run that goes so long without finishing a batch is ended; null: never.
    stall_seconds: Annotated[PositiveFloat | None, NEITHER] = 300.0
    tensorboard: Annotated[bool, NEITHER] = False

    @field_validator("devices", mode="before")
    @classmethod
    def _count_or_all(cls, value: Any) -> Any:
        if value != "all" and not (type(value) is int and value > 0):
            raise ValueError(f"trainer.devices={value} must be a count above 0, or all")
        return value


class RangeTest(Section):
    steps: PositiveInt
    mode: Literal["exponential", "linear"]
    start_lr: PositiveFloat
    end_lr: PositiveFloat | None  # null: 1000 for an exponential ramp, 1 for a linear one

    @property
    def last_lr(self) -> float:
        return self.end_lr or (1000.0 if self.mode == "exponential" else 1.0)

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.start_lr >= self.last_lr:
            raise ValueError(f"range_test.start_lr={self.start_lr} must be below range_test.end_lr")
        return self


class Recipe(Section):
    """Defaults that come with a data set or a model."""

    sgd_lr: PositiveFloat
    momentum_lr: PositiveFloat
    weight_decay: NonNegativeFloat
    steps: PositiveInt | None = None  # for this budget alone,
    eval_every: PositiveInt | None = None  # this replaces the usual twenty evaluations


class Rules(Section):
    """The keys under `compare`. They are no part of any run."""

    # Null: the suite's or the task's, with a number if a different comparison has that name.
    name: Annotated[str, Field(pattern=r"^[\w+-]{1,40}$")] | None = None
    # Per optimizer, task and seed. With 0, the optimizers run as they come.
    trials: Annotated[int, Field(ge=0, le=1000)] = 12
    seeds: Annotated[int, Field(ge=1, le=1000)] = 5  # each makes a search and one final run
    baseline: str | None = None  # null: adamw if it is listed, else the last one
    speedup: bool = False  # also train the baseline on other budgets
    untuned: bool = False  # also run each tuned optimizer as it comes
    reference: bool = True  # use the runs that ship with bsbench, where they are the same
    tune_on: Literal["loss", "metric"] = "loss"  # of the validation split, at the last step


def _is_custom(section: Any) -> str:
    has_target = isinstance(section, dict) and "_target_" in section
    return "custom" if has_target or isinstance(section, Custom) else "ours"


OwnData = ImageFolderData | OwnTextData | CsvData
AnyData = KnownImageData | PtbData | UciData | OwnData | TaskData
OurModel = Mlp | Cnn | DeepCnn | Lstm | Transformer | Autoencoder | TaskModel
OurOptimizer = (
    BsadamConfig | SgdConfig | AdagradConfig | RmspropConfig | AdamConfig | MuonConfig | CgConfig
)
AnyModel = Annotated[
    Annotated[OurModel, Field(discriminator="name"), Tag("ours")]
    | Annotated[CustomModel, Tag("custom")],
    Discriminator(_is_custom),
]
AnyOptimizer = Annotated[
    Annotated[OurOptimizer, Field(discriminator="name"), Tag("ours")]
    | Annotated[CustomOptimizer, Tag("custom")],
    Discriminator(_is_custom),
]
OurSchedule = PlainSchedule | StepSchedule | OneCycleSchedule
AnySchedule = Annotated[
    Annotated[OurSchedule, Field(discriminator="name"), Tag("ours")]
    | Annotated[CustomSchedule, Tag("custom")],
    Discriminator(_is_custom),
]


class Config(Section):
    task: Annotated[CustomTask | None, TASK, ADDED] = None  # it brings the data and the model
    dataset: Annotated[AnyData, Field(discriminator="name"), TASK]
    model: Annotated[AnyModel, TASK]
    optimizer: Annotated[AnyOptimizer, METHOD]
    # Null where the optimizer has no use for it, like the range test.
    scheduler: Annotated[AnySchedule | None, METHOD]
    trainer: Annotated[Trainer, TASK]
    range_test: Annotated[RangeTest | None, METHOD]
    seed: Annotated[int, Field(ge=0), METHOD]  # fixes weights, data order, augmentation and folds
    simulations: Annotated[PositiveInt, TASK]  # tables: how often the cross-validation is repeated
    data_dir: Location
    output_dir: Location
    force: Annotated[bool, NEITHER]  # start again, whatever has been done
    recipe: Annotated[Recipe | None, Field(exclude=True), NEITHER] = None

    @property
    def custom_sections(self) -> dict[str, Custom]:
        """Return the sections that name a user's code, by group."""
        return {group: section for group, section in self if isinstance(section, Custom)}

    @property
    def is_study(self) -> bool:
        """Return whether it trains a network per fold, and not just one."""
        return isinstance(self.dataset, TableData) and self.dataset.folds is not None

    @property
    def trains_in_blocks(self) -> bool:
        """Return whether a CPU can train its networks together, as small independent MLPs."""
        trainer, optimizer = self.trainer, self.optimizer
        return (
            self.is_study
            and isinstance(self.model, Mlp)
            and sum(self.model.hidden) <= MAX_UNITS_IN_BLOCKS
            and not isinstance(optimizer, Custom | MuonConfig)
            and getattr(optimizer, "decay_on", "all") == "all"
            and not getattr(optimizer, "max_passes", None)
            and not (trainer.clip_norm or trainer.steps or trainer.eval_every or trainer.ema)
            and trainer.score_test is True
        )

    @property
    def labels(self) -> dict[str, str]:
        """Return what folders and reports call the data, the model and the optimizer."""
        dataset: str = self.dataset.name
        if dataset.startswith("cifar") and getattr(self.dataset, "path", None):
            dataset += "-format"  # somebody's own files must never pass for CIFAR
        names = (self.task.name, "") if self.task else (dataset, self.model.name)
        return {"dataset": names[0], "model": names[1], "optimizer": self.optimizer.name}

    @property
    def trial_options(self) -> dict[str, Any]:
        """Return what the range test's trials give Bsadam beside its bounds."""
        if isinstance(self.optimizer, BsadamConfig):
            arguments = self.optimizer.arguments
            return {k: v for k, v in arguments.items() if k not in ("min_lr", "max_lr", "fused")}
        return {"weight_decay": self.optimizer.weight_decay or 0.0}

    def plain(self) -> dict[str, Any]:
        """Return the settings as strings, numbers, lists and dicts."""
        return self.model_dump(mode="json", by_alias=True)

    def with_keys(self, values: dict[str, Any]) -> Self:
        """Return a copy with other values for dotted keys. They are not checked."""
        config = self
        for key, value in values.items():
            section, _, name = key.partition(".")
            changed = getattr(config, section).replace(**{name: value}) if name else value
            config = config.replace(**{section: changed})
        return config


class Definition(NamedTuple):
    """A class or function that no module holds, such as a notebook's."""

    pickled: bytes
    digest: str  # of what it does
    modules: list[str]  # that it uses


@dataclass(frozen=True, eq=False)
class Job:
    """A run that has been asked for."""

    command: Command
    config: Config
    overrides: list[str] = field(default_factory=list)
    names_scheduler: bool = True  # if not, an optimizer that wants no schedule gets none
    names_decay: bool = True  # if not, a user's class keeps a weight decay of its own
    resources: dict[str, Any] = field(default_factory=dict)  # its `hydra.launcher`, on a cluster
    forced_at: str | None = None  # with force=true: when the command was first given
    purpose: str | None = None  # in a comparison: trial, final, ladder or untuned
    takes_reference: bool = False  # whether a run that ships with bsbench may stand in for it
    to_time: dict[str, Job] = field(default_factory=dict)  # if any, it only times these
    definitions: dict[str, Definition] = field(default_factory=dict)  # for another process

    @cached_property
    def users_code(self) -> frozenset[str]:
        """Return a text for each piece of a user's code that it imports, and for a task's data."""
        texts = set()
        for job in self, *self.to_time.values():
            for group, section in job.config.custom_sections.items():
                # Any text may name a class. Numbers matter only to a task, which keeps its data.
                names = [v for v in section.arguments.values() if isinstance(v, str | dict)]
                texts.add(repr(section if group == "task" else [section.target, *names]))
        return frozenset(texts)

    @property
    def keeps_weights(self) -> bool:
        return self.purpose in (None, "final")
