"""What each process of test_trainer_processes.py runs under torchrun. The argument is a directory to write in."""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from diffperf import Trainer
from diffperf.networks import DiT, UNet
from diffperf.objectives import EDM, IMM, TD, MeanFlow
from tests.training.own_networks import MLP, POINTS, Policy, Slope, make_stateful_network

RANK, DIRECTORY = int(os.environ["RANK"]), sys.argv[1]


def all_gather(value):
    values = [torch.empty_like(value) for _ in range(2)]
    dist.all_gather(values, value)
    return values


def train_policy(rows):
    trainer = Trainer(copy.deepcopy(policy), IMM(k=4), accumulate=2, seed=5)
    observation = {"joints": POINTS[rows], "cameras": [None, POINTS[rows, None]]}
    for _ in range(3):
        trainer.step(POINTS[rows], observation=observation, goals=[POINTS[rows, 0]])
    return trainer


def train_with_jvp(rows):
    averages = []
    for objective in (IMM(target="tangent"), MeanFlow()):
        trainer = Trainer(copy.deepcopy(mlp), objective, accumulate=2, seed=5)
        for _ in range(3):
            trainer.step(POINTS[rows])
        assert trainer.update.applied == 3
        averages.append(trainer.average.state_dict())
    return averages


def make_stateful_trainer(seed):
    torch.manual_seed(seed + RANK)  # Each process starts with other weights.
    return Trainer(make_stateful_network(1), TD(), accumulate=2)


torch.manual_seed(0)
policy, mlp, mine = Policy(), MLP(), slice(8 * RANK, 8 * RANK + 8)
launcher_rank = os.environ.pop("RANK")
alone, tangents_alone = train_policy(slice(None)), train_with_jvp(slice(None))
dist.init_process_group("gloo", f"file://{DIRECTORY}/store", rank=RANK, world_size=2)
in_own_group = train_policy(mine)
dist.destroy_process_group()
os.environ["RANK"] = launcher_rank
for together in (in_own_group, train_policy(mine)):  # The second starts the group itself.
    assert (alone.world.size, together.world.size) == (1, 2)
    assert_close(together.average.state_dict(), alone.average.state_dict())
assert_close(train_with_jvp(mine), tangents_alone)

first, masks = make_stateful_trainer(10), []
first.network.layers[2].register_forward_hook(lambda module, inputs, output: masks.append((output == 0).float()))
first.step(POINTS[mine])
assert not torch.equal(*all_gather(masks[1]))  # The target's pass is first, and has no dropout.
first.save(f"{DIRECTORY}/state.safetensors")
dist.barrier()
second = make_stateful_trainer(20)
second.load(f"{DIRECTORY}/state.safetensors")
for _ in range(3):
    assert first.step(POINTS[mine]) == second.step(POINTS[mine])
for name, value in first.update.state_dict().items():
    assert torch.equal(value, second.update.state_dict()[name]) and torch.equal(*all_gather(value)), name

tangent = Trainer(MLP(times=1), Slope())
for _ in range(3):
    tangent.step(POINTS[mine])
assert tangent.update.applied == 3 and torch.equal(*all_gather(tangent.network.layers[0].weight.detach()))

images = torch.randn(4, 3, 4, 4)
unet = Trainer(UNet((3, 4, 4), channels=4, multipliers=(1,), blocks=1, augment_labels=9), EDM())
assert all(unet.step(images).isfinite() for _ in range(3))  # One of its layers is unused.

DDPOptimizer.compile_fn = None  # Dynamo would call it to cut a block into pieces.
compiler = CompileCounterWithBackend("eager")
dit = Trainer(DiT((3, 4, 4), width=8, depth=1, heads=1), EDM(), compile={"backend": compiler})
dit.step(torch.randn(4, 3, 4, 4))
assert compiler.frame_count == 5  # Four blocks and the loss.
own = Trainer(make_stateful_network(), IMM(), compile={"backend": "aot_eager"}, accumulate=2)
for _ in range(3):
    own.step(POINTS[mine])
assert own.update.applied == 3 and torch.equal(*all_gather(own.network.layers[0].weight.detach()))
dist.destroy_process_group()
