"""Every op in plain PyTorch: the definition that the kernels are tested against.

Internal; call these through `diffperf.ops` with `backend="reference"`, which checks the arguments.
"""

__all__: list[str] = []
