"""Which models go with which data sets, and what naming only one of them implies."""

from bsbench.config.schema import AnyData, ImageData, TextData

IMPLIED_MODEL = {
    "cifar10": "resnet34",
    "cifar100": "resnet34",
    "ptb": "lstm",
    "text": "lstm",
    "image_folder": "cnn",
}
IMPLIED_DATASET = {
    "resnet34": "cifar10",
    "densenet121": "cifar10",
    "senet34": "cifar10",
    "lstm": "ptb",
}


def implied_overrides(dataset: str | None, model: str | None) -> list[str]:
    if model is None and dataset in IMPLIED_MODEL:
        return [f"model={IMPLIED_MODEL[dataset]}"]
    if dataset is None and model in IMPLIED_DATASET:
        return [f"dataset={IMPLIED_DATASET[model]}"]
    return []


def models_for(dataset: AnyData) -> tuple[str, ...]:
    if isinstance(dataset, ImageData):
        return "mlp", "cnn", "resnet34", "densenet121", "senet34"
    return ("lstm",) if isinstance(dataset, TextData) else ("mlp",)
