"""A script for torchrun that ends while one of gloo's threads still needs the interpreter, as on a busy machine."""

import threading
import time

import torch
import torch.distributed as dist

from diffperf import Trainer
from diffperf.objectives import EDM
from tests.training.own_networks import MLP

trainer, started = Trainer(MLP(times=1), EDM()), threading.Event()


def linger(future):
    started.set()
    time.sleep(0.05)


if trainer.world.is_main_process:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
    dist.send(torch.ones(1), 1)  # Only now can the sum finish, so a thread of gloo's runs the callback.
    started.wait()
else:
    dist.recv(torch.ones(1), 0)
    dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
