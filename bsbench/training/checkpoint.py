"""Save and load checkpoints, which hold only tensors and plain types."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from bsbench.errors import RunError
from bsbench.progress import note
from bsbench.runs.migrate import lift_optimizer

State = dict[str, Any]


def serialised(state: State) -> memoryview:
    buffer = io.BytesIO()  # torch would hide a full disk behind an error of its own
    torch.save(state, buffer)
    return buffer.getbuffer()


def load_state(path: Path, discard_damaged: bool = False, is_users: bool = False) -> State:
    """Load a checkpoint, or return an empty state if the file does not exist.

    A user's optimizer may keep objects in its state, which are not safe to load. With `is_users`,
    the state is then empty too.
    """
    if not path.exists():
        return {}
    try:
        with zipfile.ZipFile(path) as archive:  # torch does not check the checksums that it writes
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        if discard_damaged:
            note(f"{path} is damaged; doing that work again, as force=true asks.")
            return {}
        if is_users and isinstance(error, pickle.UnpicklingError):
            note("Starting this run again, since its state is more than tensors and plain types.")
            return {}
        problem = "is damaged. Restore it, or add"
        if isinstance(error, pickle.UnpicklingError):
            problem = "holds more than tensors and plain types, so it is not loaded. Add"
        raise RunError(f"{path} {problem} force=true to do that work again.") from error


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: State) -> None:
    """Load an optimizer's state without casting its tensors to the type of the weights."""
    with torch.optim.preserve_state_dtype_on_load():
        optimizer.load_state_dict(lift_optimizer(saved))
