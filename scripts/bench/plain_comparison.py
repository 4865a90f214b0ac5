"""Make again every training run of an offline comparison, as a plain script would: one by one.

It reads their settings from the folder that it is given. It writes and draws nothing.
"""

import math
import sys
from pathlib import Path

import torch
import yaml
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional

from bsbench.models.autoencoder import autoencoder
from bsbench.optim import Bsadam

DIGITS = load_digits()
PIXELS = torch.tensor(DIGITS.data, dtype=torch.float32) / 16
TRAIN, VAL, TEST = torch.randperm(len(PIXELS)).split([1150, 287, 360])


def train(config: dict) -> None:
    trainer, settings, schedule = config["trainer"], config["optimizer"], config["scheduler"]
    steps = trainer["steps"]
    torch.manual_seed(config["seed"])
    model = autoencoder(64, config["model"]["hidden"])
    kind = {"bsadam": Bsadam, "sgdm": torch.optim.SGD, "adamw": torch.optim.AdamW}[settings["name"]]
    keys = settings.keys() & {"lr", "min_lr", "max_lr", "betas", "momentum", "weight_decay"}
    length = {"total_steps": steps} if kind is Bsadam else {}
    optimizer = kind(model.parameters(), **{key: settings[key] for key in keys}, **length)

    def factor(step: int) -> float:
        warm_up = min((step + 1) / max(schedule["warmup_steps"], 1), 1)
        return warm_up * (1 + math.cos(math.pi * step / steps)) / 2

    def loss(rows: Tensor) -> Tensor:
        inputs = PIXELS[rows]
        return functional.binary_cross_entropy_with_logits(model(inputs), inputs) * 64

    scheduler = schedule and torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    batches: list[Tensor] = []
    for step in range(1, steps + 1):
        batches = batches or list(TRAIN[torch.randperm(len(TRAIN))].split(trainer["batch_size"]))
        optimizer.zero_grad()
        loss(batches.pop(0)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        if step % trainer["eval_every"] == 0:
            with torch.no_grad():
                loss(VAL).item()
    if trainer["score_test"]:
        loss(TEST).item()


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    for path in sorted(Path(sys.argv[1]).rglob("config.yaml")):
        train(yaml.safe_load(path.read_text()))
