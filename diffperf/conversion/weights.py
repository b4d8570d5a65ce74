"""Reading a network's weights one tensor at a time, whether or not FSDP2 has sharded them."""

from collections.abc import Callable

from torch import Tensor, distributed, nn


def is_sharded(network: nn.Module) -> bool:
    return any(hasattr(module, "reshard") for module in network.modules())


def reshard(network: nn.Module) -> None:
    """Put the shards back in place of the whole weights that FSDP2 keeps after a forward pass."""
    for module in network.modules():
        if hasattr(module, "reshard"):
            module.reshard()  # type: ignore[operator]


def gather_tensor(tensor: Tensor) -> Tensor:
    """Return the whole tensor, detached. Collective for a DTensor: call on every rank."""
    tensor = tensor.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def write_on_main_process[Result](write: Callable[[], Result], is_collective: bool) -> Result | None:
    """Call `write` on rank 0 and raise its error on every rank. Without `is_collective`, just call it."""
    if not is_collective:
        return write()
    result, error = None, None
    if distributed.get_rank() == 0:
        try:
            result = write()
        except Exception as caught:  # The other ranks would wait for the next collective for ever.
            error = caught
    message = [None if error is None else f"{type(error).__name__}: {error}"]
    distributed.broadcast_object_list(message, src=0)
    if message[0] is not None:
        raise error or RuntimeError(f"rank 0 failed with {message[0]}")
    return result
