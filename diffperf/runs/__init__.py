"""The runs of diffperf.train: their settings, directories, loop, reports and trained models."""

from diffperf.runs.model import load

__all__ = ["load"]
