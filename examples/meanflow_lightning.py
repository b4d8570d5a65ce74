"""MeanFlow in Lightning: a transformer generates padded sequences that rise to a given height.

python examples/meanflow_lightning.py --precision bf16-mixed
"""

import argparse
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import diffperf

MAX_LENGTH, WIDTH = 8, 32


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input, self.output = nn.Linear(1, WIDTH), nn.Linear(WIDTH, 1)
        self.condition = nn.Sequential(nn.Linear(3, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.positions = nn.Parameter(torch.randn(MAX_LENGTH, WIDTH))
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)

    def forward(self, x: Tensor, t: Tensor, r: Tensor, height: Tensor, is_valid: Tensor) -> Tensor:
        condition = self.condition(torch.column_stack([t, t - r, height]))
        tokens = self.input(x) + self.positions + condition[:, None]
        return self.output(self.block(tokens, src_key_padding_mask=~is_valid))


class MeanFlowModule(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network, self.objective = Network(), diffperf.objectives.MeanFlow()

    def compute_loss(self, x0: Tensor, height: Tensor, is_valid: Tensor) -> Tensor:
        # The loss and the network each get their own mask.
        return self.objective(self.network, x0, loss_mask=is_valid[:, :, None], height=height, is_valid=is_valid)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.compute_loss(*batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("validation_loss", self.compute_loss(*batch), prog_bar=True)

    def configure_optimizers(self) -> tuple[list[Any], list[Any]]:
        optimizer = torch.optim.Adam(self.parameters(), lr=5e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)]


def sample_sequences(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return (count, MAX_LENGTH, 1) sequences that are padded with NaN, their heights, and their masks."""
    height, lengths = 2 * torch.rand(count) - 1, torch.randint(3, MAX_LENGTH + 1, (count, 1))
    is_valid = torch.arange(MAX_LENGTH) < lengths
    sequences = height[:, None] * torch.linspace(0, 1, MAX_LENGTH) + 0.01 * torch.randn(count, MAX_LENGTH)
    return sequences.masked_fill(~is_valid, torch.nan)[:, :, None], height, is_valid


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--precision", default="32-true")
arguments = parser.parse_args()

torch.manual_seed(0)
module = MeanFlowModule()
trainer = lightning.Trainer(
    max_epochs=arguments.epochs, precision=arguments.precision, devices=1, logger=False, enable_checkpointing=False
)
training, validation = (DataLoader(TensorDataset(*sample_sequences(count)), batch_size=64) for count in (3200, 256))
trainer.fit(module, training, validation)

expected, height, is_valid = sample_sequences(200)
noise = torch.randn_like(expected) * is_valid[:, :, None]  # Training has zeros as padding.
samples = module.objective.sample(module.network.eval(), noise, steps=1, height=height, is_valid=is_valid)
error = (samples - expected)[is_valid].abs().mean()
print(f"mean absolute error in one step: {error:.3f}")
