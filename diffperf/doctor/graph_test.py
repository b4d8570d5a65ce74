"""The self-test of CUDA graphs: captured training steps must match eager ones."""

import torch
from torch import Tensor

from diffperf.backends import self_test
from diffperf.networks import UNet
from diffperf.objectives import IMM
from diffperf.training.cuda_graph import EAGER_STEPS
from diffperf.training.trainer import Trainer

SHAPE, REPLAY_COUNT = (1, 8, 8), 3
# cuDNN's weight gradients do not repeat bit for bit. A replay with stale inputs or noise errs by over 0.1.
TOLERANCE = 2e-2


def run_steps(device: torch.device, *, cuda_graphs: bool) -> list[Tensor]:
    """Return the losses of the steps after the warm-up, and the change of the weights during them."""
    objective = IMM(k=6, sigma_data=0.5)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = UNet(SHAPE, channels=16, multipliers=(1,), blocks=1, dropout=0.1, **objective.get_network_options())
        for (
            parameter
        ) in network.parameters():  # A new network's output layers are near zero, which would hide the rest.
            parameter.detach().add_(torch.randn(parameter.shape), alpha=0.05)
        batches = (torch.rand(EAGER_STEPS + REPLAY_COUNT, 16, *SHAPE) * 2 - 1).to(device)
    trainer = Trainer(network.to(device), objective, seed=0, lr=1e-3, precision="fp32", cuda_graphs=cuda_graphs)

    def flatten_weights() -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])

    for batch in batches[:EAGER_STEPS]:
        trainer.step(batch)
    initial_weights = flatten_weights()
    losses = torch.stack([trainer.step(batch) for batch in batches[EAGER_STEPS:]])
    return [losses, flatten_weights() - initial_weights]


def check_cuda_graph(device: torch.device) -> self_test.SelfTestResult:
    try:
        pairs = zip(run_steps(device, cuda_graphs=True), run_steps(device, cuda_graphs=False), strict=True)
        distance = (
            torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
        )
    except Exception as error:  # A broken driver is what a self-test is for.
        return self_test.SelfTestResult("broken", f"a captured step: {self_test.summarize_error(error)}")
    return self_test.SelfTestResult(
        "passed" if distance <= TOLERANCE else "wrong", f"a captured step: error {distance:.0e}"
    )
