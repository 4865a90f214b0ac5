"""The problems that can be trained: each owns its data, its model, its loss and its metric."""

import torch

from bsbench.config.schema import Config
from bsbench.tasks.base import Task
from bsbench.tasks.images import ImageTask
from bsbench.tasks.reconstruction import ReconstructionTask
from bsbench.tasks.tables import TableTask
from bsbench.tasks.text import TextTask
from bsbench.tasks.user import UserTask
from bsbench.tasks.windows import WindowTask

TASKS: dict[str, type[Task]] = {
    "images": ImageTask,
    "reconstruction": ReconstructionTask,
    "text": TextTask,
    "windows": WindowTask,
    "table": TableTask,
    "user": UserTask,
}


def make_task(config: Config, device: torch.device) -> Task:
    """A model may ask for another than its data's usual one. A study's is its first fold."""
    return TASKS[vars(type(config.model)).get("task", config.dataset.task)](config, device)
