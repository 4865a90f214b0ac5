"""The type, range and meaning of every setting. The values themselves are in conf/."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

Share = Annotated[float, Field(ge=0, lt=1)]
Betas = Annotated[list[Share], Field(min_length=2, max_length=2)]
Location = Annotated[Path, Field(strict=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Data(Section):
    limit_train: PositiveInt | None  # use only so many examples (tokens for text)
    limit_test: PositiveInt | None  # likewise, for the test split and a text's validation split
    val_fraction: Share  # this share of the training data is held out for tuning


class ImageData(Data):
    mean: list[float] | None  # per channel, for pixels in [0, 1]; null: from the training split
    deviation: list[PositiveFloat] | None
    augment: bool  # pad, crop at random and flip


class ImageFolderData(ImageData):
    name: Literal["image_folder"]
    path: Location  # a subfolder per class, perhaps inside train/ and test/
    size: Annotated[int, Field(ge=8)]  # images are scaled and centre-cropped to this many pixels


class KnownImageData(ImageData):
    name: Literal["digits", "mnist", "cifar10", "cifar100"]
    path: Location | None = None  # CIFAR only: the user's own files in its binary format

    @model_validator(mode="after")
    def _path_has_a_reader(self) -> Self:
        if self.path and self.name in ("digits", "mnist"):
            raise ValueError(f"dataset={self.name} takes no dataset.path; use data_dir")
        return self


class TextData(Data):
    window: PositiveInt  # steps of backpropagation through time
    limit_train: Annotated[int, Field(ge=2)] | None
    limit_test: Annotated[int, Field(ge=2)] | None


class PtbData(TextData):
    name: Literal["ptb"]


class TextFolderData(TextData):
    name: Literal["text"]
    path: Location  # holds train.txt, valid.txt and test.txt


class TableData(Data):
    folds: Annotated[int, Field(ge=2)]  # the k of k-fold cross-validation


class UciData(TableData):
    name: Literal["iris", "diabetes", "sonar", "yeast", "ecoli"]
    block_size: PositiveInt  # how many networks are trained, and saved, together


class CsvData(TableData):
    """A column goes by its name, or by its number from 1."""

    name: Literal["csv"]
    path: Location
    target: str | int | None  # the column of classes; null: the last
    ignore: list[str | int]  # columns to leave out
    keep: list[str | int]  # columns to use although they look like IDs
    categorical: list[str | int]  # columns of numbers that stand for categories
    missing: list[str | int | float]  # more ways to write a missing value
    skip_lines: list[PositiveInt]
    header: bool | None  # null, like the next two: work it out from the file
    delimiter: Annotated[str, Field(pattern=r"^(tab|space|[^\"])$")] | None
    decimal: Literal["point", "comma"] | None

    @field_validator("ignore", "keep", "categorical", "missing", "skip_lines", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


class Custom(Section):
    """The user's own class. Keys that we do not know are its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str  # what folders and reports call it
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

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


class CustomOptimizer(Custom):
    lr: NonNegativeFloat | None = None  # null, like the next: the class's own default
    weight_decay: NonNegativeFloat | None
    closure: bool = False  # give `step` a closure, although it does not insist on one


class Mlp(Section):
    name: Literal["mlp"]
    hidden: list[PositiveInt]  # units per hidden layer
    activation: Literal["relu", "logistic"]


class Cnn(Section):
    name: Literal["cnn"]
    filters: PositiveInt


class DeepCnn(Section):
    name: Literal["resnet34", "densenet121", "senet34"]


class Lstm(Section):
    name: Literal["lstm"]
    layers: PositiveInt
    units: PositiveInt  # of the embedding and of each layer
    dropout: Share


class FirstOrder(Section):
    lr: PositiveFloat
    weight_decay: NonNegativeFloat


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


class CgConfig(Section):
    name: Literal["pr", "pr+", "mpr+"]
    c1: Annotated[float, Field(gt=0, lt=1)]  # Wolfe's sufficient decrease
    c2: Annotated[float, Field(gt=0, lt=1)]  # Wolfe's curvature condition
    descent_weight: Annotated[float, Field(gt=0.25)] = 1.0  # MPR+'s C; the others ignore it
    weight_decay: NonNegativeFloat  # added to the objective

    @model_validator(mode="after")
    def _wolfe_constants_in_order(self) -> Self:
        if self.c1 >= self.c2:
            raise ValueError(f"optimizer.c1={self.c1} must be below optimizer.c2={self.c2}")
        return self


class Schedule(Section):
    warmup_epochs: NonNegativeFloat  # the rate rises linearly over so many epochs


class PlainSchedule(Schedule):
    name: Literal["constant", "cosine"]


class StepSchedule(Schedule):
    name: Literal["step"]
    after: Annotated[float, Field(gt=0, le=1)]  # after this share of the epochs,
    factor: PositiveFloat  # the rate is multiplied by this


class OneCycleSchedule(Schedule):
    name: Literal["one_cycle"]
    ratio: Annotated[float, Field(ge=1)]  # the peak, optimizer.lr, over the lowest rate


class Trainer(Section):
    epochs: PositiveInt  # for conjugate gradient, iterations
    batch_size: PositiveInt | None  # over all devices; null: a table's whole training fold
    accelerator: Literal["auto", "cpu", "cuda", "mps"]
    devices: int | Literal["all"]
    precision: Literal["fp32", "bf16"]
    compile: bool
    clip_norm: PositiveFloat | None  # the gradient is scaled down to this norm
    error_goal: PositiveFloat | None  # tables: a network stops at this training loss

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
    """Defaults that the optimizers' own files refer to."""

    sgd_lr: PositiveFloat
    momentum_lr: PositiveFloat
    weight_decay: NonNegativeFloat


def _is_custom(section: Any) -> str:
    has_target = isinstance(section, dict) and "_target_" in section
    return "custom" if has_target or isinstance(section, Custom) else "ours"


OwnData = ImageFolderData | TextFolderData | CsvData
AnyData = KnownImageData | PtbData | UciData | OwnData
OurModel = Mlp | Cnn | DeepCnn | Lstm
OurOptimizer = BsadamConfig | SgdConfig | AdagradConfig | RmspropConfig | AdamConfig | CgConfig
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
AnySchedule = PlainSchedule | StepSchedule | OneCycleSchedule


class Config(Section):
    dataset: Annotated[AnyData, Field(discriminator="name")]
    model: AnyModel
    optimizer: AnyOptimizer
    scheduler: Annotated[AnySchedule | None, Field(discriminator="name")]  # null where unused
    trainer: Trainer
    range_test: RangeTest | None  # null where none runs
    seed: Annotated[int, Field(ge=0)]  # fixes weights, data order, augmentation and folds
    simulations: PositiveInt  # tables: how often the cross-validation is repeated
    data_dir: Location
    output_dir: Location
    force: bool  # run again although the run has finished
    recipe: Annotated[Recipe | None, Field(exclude=True)] = None

    @property
    def dataset_label(self) -> str:
        """Somebody's own files in CIFAR's format must never pass for CIFAR."""
        name = self.dataset.name
        own_files = name.startswith("cifar") and getattr(self.dataset, "path", None)
        return f"{name}-format" if own_files else name

    @property
    def trial_options(self) -> dict[str, Any]:
        """What the range test's trials give Bsadam beside its bounds."""
        if isinstance(self.optimizer, BsadamConfig):
            return self.optimizer.model_dump(exclude={"name", "min_lr", "max_lr", "fused"})
        return {"weight_decay": self.optimizer.weight_decay or 0.0}

    def plain(self) -> dict[str, Any]:
        """As strings, numbers, lists and dicts."""
        return self.model_dump(mode="json", by_alias=True)
