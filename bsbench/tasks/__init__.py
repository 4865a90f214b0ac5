"""A task is a problem to train on, with its own data, model, loss and metric."""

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
    """Build the task that the model asks for, or else the data's. A study gets its first fold."""
    return TASKS[vars(type(config.model)).get("task", config.dataset.task)](config, device)
