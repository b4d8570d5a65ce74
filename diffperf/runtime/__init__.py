"""What every layer needs of the machine and of torch. Nothing here imports the rest of diffperf."""

__all__: list[str] = []
