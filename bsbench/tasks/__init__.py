"""The problems that can be trained: each owns its data, its model, its loss and its metric."""

import torch

from bsbench.config.schema import Config
from bsbench.tasks.base import Task
from bsbench.tasks.images import ImageTask
from bsbench.tasks.tables import TableTask
from bsbench.tasks.text import TextTask
from bsbench.tasks.user import UserTask

TASKS: dict[str, type[Task]] = {
    "images": ImageTask,
    "text": TextTask,
    "table": TableTask,
    "user": UserTask,
}


def make_task(config: Config, device: torch.device) -> Task:
    """A study's is its first fold."""
    return TASKS[config.dataset.task](config, device)
