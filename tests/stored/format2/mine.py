import torch
from torch import nn
from torch.utils.data import TensorDataset


class Parabola:
    def datasets(self):
        x = torch.arange(-30, 30)[:, None] / 16  # exact on every processor
        return {
            "train": TensorDataset(x[::2], x[::2].square()),
            "test": TensorDataset(x[1::2], x[1::2].square()),
        }

    def model(self):
        return nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()
