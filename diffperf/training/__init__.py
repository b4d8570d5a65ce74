"""`diffperf.Trainer` and its parts. Only the class itself is public."""

__all__: list[str] = []
