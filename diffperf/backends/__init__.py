"""The seam between the ops and their compiled kernels. Internal."""

__all__: list[str] = []
