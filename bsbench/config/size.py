"""Tell from its settings alone whether a run is too small to keep a GPU busy."""

from bsbench.config.schema import Config, Custom, Lstm, TableData, TextData, Transformer

SMALL_MODELS, SMALL_BATCH = ("mlp", "cnn", "autoencoder", "resnet8"), 512
SMALL_TEXT_WORK = 1 << 27  # layers × width² × the tokens of a batch


def is_small(config: Config) -> bool:
    """Return whether several such runs fit on one GPU. A user's model is taken to be large."""
    model, batch = config.model, config.trainer.batch_size or 0
    if isinstance(model, Transformer | Lstm):
        assert isinstance(config.dataset, TextData)
        width = model.width if isinstance(model, Transformer) else model.units
        return model.layers * width**2 * batch * config.dataset.window <= SMALL_TEXT_WORK
    return not isinstance(model, Custom) and model.name in SMALL_MODELS and batch <= SMALL_BATCH


def needs_no_gpu(config: Config) -> bool:
    """Return whether a run asks for the CPU, or leaves the choice and is faster on a core."""
    is_tiny = config.dataset.name == "digits" and is_small(config)
    is_tiny = is_tiny or isinstance(config.dataset, TableData)
    return config.trainer.accelerator == "cpu" or (config.trainer.accelerator == "auto" and is_tiny)
