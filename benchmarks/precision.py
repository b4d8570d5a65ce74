"""How far the precision of each pass turns the gradient from the float64 one, after brief training on the digits."""

import copy
import math
import statistics
from itertools import islice, pairwise

import torch
from torch import nn

from diffperf import Trainer
from diffperf.data.batches import open_batches
from diffperf.data.sources import open_dataset
from diffperf.networks import UNet
from diffperf.runtime.precision import autocast, set_matmul_precision


class FixedPrecisionNetwork(nn.Module):
    def __init__(self, network, precision):
        super().__init__()
        self.is_exact, self.precision = precision == "fp64", "fp32" if precision == "fp64" else precision
        self.network = copy.deepcopy(network).double() if self.is_exact else network

    def forward(self, x, *times):
        with set_matmul_precision(self.precision), autocast(self.precision, x.device):
            return self.network(x.double() if self.is_exact else x, *times)


def compute_angle(a, b):
    chord = (a / a.norm() - b / b.norm()).norm().item()
    return math.degrees(2 * math.asin(min(chord / 2, 1)))


class TrainedNetwork:
    def __init__(self, objective, device, *, channels, steps, count, batch_size=128):
        sizes = {"channels": channels, "multipliers": (1, 2), "blocks": 1}
        self.network = UNet((1, 8, 8), **sizes, **objective.get_network_options()).to(device)
        trainer = Trainer(self.network, objective)
        with open_batches(open_dataset("digits"), batch_size=batch_size, seed=0, first=0, device=device) as stream:
            for batch in islice(stream, steps):
                trainer.step(batch.x0)
            self.images = [batch.x0 for batch in islice(stream, count)]
        self.target = trainer.average if objective.target_average else self.network

    def gradient(self, objective, precisions, index):
        """As one float64 vector, at the largest loss scale that does not overflow."""
        student, target = map(FixedPrecisionNetwork, (self.network, self.target), precisions)
        for scale in (4.0**power for power in range(8, -1, -1)):
            torch.manual_seed(index)
            with set_matmul_precision(student.precision):
                loss = objective(student, self.images[index], target_network=target)
                parts = torch.autograd.grad(loss * scale, list(student.parameters()))
            if (vector := torch.cat([part.flatten() for part in parts]).double() / scale).isfinite().all():
                return vector
        raise ValueError(f"the {precisions[0]} gradient overflows at every loss scale")

    def angles(self, objective, pairs):
        """Yields a row for each pair of precisions. The angle between batches is the noise that training lives with."""
        exact = [self.gradient(objective, ("fp64", "fp64"), index) for index in range(len(self.images))]
        between = statistics.median(compute_angle(*pair) for pair in pairwise(exact))
        for pair in pairs:
            angles = [compute_angle(self.gradient(objective, pair, index), each) for index, each in enumerate(exact)]
            row = {"precision": pair[0], "target_precision": pair[1], "degrees": statistics.median(angles)}
            yield row | {"degrees_between_batches": between}
