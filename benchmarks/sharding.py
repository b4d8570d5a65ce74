"""The bytes of training state in one process, and in each of several FSDP2 ranks: `python -m benchmarks.sharding`.

It counts every tensor that is alive between the backward pass and the update of the second step, on the CPU.
"""

import argparse
import gc
import json
import os
import subprocess
import sys

import torch
import torch.distributed as dist

from diffperf import Trainer
from diffperf.networks import DiT
from diffperf.networks.dit import SIZES
from diffperf.objectives import IMM
from diffperf.runtime.dtensors import get_local_tensors

SHAPE, BATCH_SIZE_PER_RANK = (4, 4, 4), 4
MAX_RATIO_FOR_TWO_RANKS = 0.55


def count_tensor_bytes():
    gc.collect()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    storages = [tensor.untyped_storage() for tensor in get_local_tensors(tensors) if tensor.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure_rank(size, optimizer, sharding):
    objective, x0 = IMM(sigma_data=0.5), torch.randn(BATCH_SIZE_PER_RANK, *SHAPE)
    sizes = {"width": 32, "depth": 2, "heads": 2} if size == "tiny" else SIZES[size]._asdict()
    network = DiT(SHAPE, **sizes, **objective.get_network_options())
    trainer = Trainer(network, objective, optimizer=optimizer, sharding=sharding)
    trainer.step(x0)
    trainer.backward(x0, {})
    byte_count = max(trainer.world.gather_objects(count_tensor_bytes()))
    if trainer.world.is_main_process:
        print(json.dumps({"parameters": sum(map(torch.numel, network.parameters())), "bytes": byte_count}))
    if dist.is_initialized():
        dist.destroy_process_group()


def run_measurement(rank_count, size, optimizer):
    command = ["-m", "benchmarks.sharding", "--size", size, "--optimizer", optimizer, "--worker"]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={rank_count}",
    ]
    command = [*command, "none"] if rank_count == 1 else [*launcher, *command, "fsdp"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run([sys.executable, *command], env=environment, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="B", choices=["tiny", *SIZES], help="of the DiT; B has 130M parameters")
    parser.add_argument("--optimizer", default="muon")
    parser.add_argument("--worker", choices=["none", "fsdp"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        measure_rank(arguments.size, arguments.optimizer, arguments.worker)
        return
    single, sharded = (run_measurement(count, arguments.size, arguments.optimizer) for count in (1, 2))
    for name, result in (("one process", single), ("each of two ranks", sharded)):
        per_parameter = result["bytes"] / result["parameters"]
        print(
            f"{name}: {result['bytes'] / 1e6:,.0f} MB, {per_parameter:.2f} bytes for each of {result['parameters']:,}"
        )
    ratio = sharded["bytes"] / single["bytes"]
    print(f"ratio {ratio:.3f}; the target is at most {MAX_RATIO_FOR_TWO_RANKS}")
    sys.exit(ratio > MAX_RATIO_FOR_TWO_RANKS)


if __name__ == "__main__":
    main()
