"""`python -m diffperf.doctor`, and the self-tests that it shares with the selection of a backend."""

__all__: list[str] = []
