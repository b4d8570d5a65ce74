"""Scoring samples against data, for the commands. Nothing here is public."""

__all__: list[str] = []
