"""The gradient of a loss over a group of samples, with the activations of one micro-batch alive at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from diffperf.model_utils.state import preserve_module_state
from diffperf.objectives.base import Inputs, shared_dropout, zero_padding


def backward_in_micro_batches[Result](
    inputs: Inputs,
    micro_batch_size: int,
    *,
    network: nn.Module,
    run_networks: Callable[[slice, Inputs], tuple[Tensor, Tensor | None]],
    backward_loss: Callable[[Tensor, Tensor | None], Result],
    backward_student: Callable[[slice, Inputs, Tensor], object],
) -> Result:
    """Backpropagate by gradient caching (Gao et al., 2021), at the cost of one more forward pass.

    The loss couples the samples only through the network's outputs. So compute those without a graph, differentiate the
    loss by them, and run each micro-batch again to backpropagate its rows of that gradient. The random generators and
    the buffers of `network` are restored after the first phase, so that the second computes the same outputs.

    Args:
        inputs: The inputs of the whole group, from `Objective.prepare_inputs`.
        micro_batch_size: The number of samples in one network pass.
        network: The student.
        run_networks: Returns `Objective.run_networks` for the given rows and their inputs. Gradients are disabled.
        backward_loss: Takes the two outputs of the whole group, and backpropagates the loss to the first.
        backward_student: Runs the student on the given rows and their inputs, and backpropagates the given gradient.

    Returns:
        The result of `backward_loss`.
    """
    x = inputs.student[0]
    slices = [slice(start, start + micro_batch_size) for start in range(0, len(x), micro_batch_size)]

    def compute_outputs(rows: slice) -> tuple[Tensor, Tensor | None]:
        f, f_target = run_networks(rows, inputs.select_rows(rows))
        return f.detach(), f_target

    with torch.no_grad(), shared_dropout(x.device), preserve_module_state(list(network.modules())):
        outputs, target_outputs = zip(*map(compute_outputs, slices), strict=True)
    f = torch.cat(outputs).requires_grad_()
    result = backward_loss(f, None if target_outputs[0] is None else torch.cat(target_outputs))
    assert f.grad is not None
    gradient = zero_padding(f.grad, inputs.mask)
    for rows in slices:
        backward_student(rows, inputs.select_rows(rows), gradient[rows])
    return result
