"""A user's factories. The tests copy this file into their directory, as the module `mine`."""

import torch
from torch import nn


class Network(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        size = torch.Size(shape).numel()
        self.layers = nn.Sequential(nn.Linear(size + 2, 16), nn.Dropout(0.1), nn.SiLU(), nn.Linear(16, size))
        self.label = nn.Embedding(classes + 1, size) if classes else None
        self.register_buffer("offset", torch.randn(size), persistent=False)

    def forward(self, x, t, s, labels=None):
        flat = x.flatten(1) + (self.offset if labels is None else self.label(labels))
        return self.layers(torch.cat([flat, t[:, None], s[:, None]], dim=1)).view(x.shape)


def actions():
    return 3 * torch.randn(24, 5, 2), torch.arange(24) % 3


def needs_more(width):
    return nn.Linear(width, width)
