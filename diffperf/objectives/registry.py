"""The objectives that the commands know. Their flags and the choice of samplers follow from this table."""

import json
from dataclasses import asdict
from typing import Any

from diffperf.objectives.base import Objective
from diffperf.objectives.edm import EDM
from diffperf.objectives.imm import GMMN, IMM, Consistency
from diffperf.objectives.meanflow import MeanFlow
from diffperf.objectives.td import TD

OBJECTIVES: dict[str, type[Objective]] = {
    "imm": IMM,
    "td": TD,
    "edm": EDM,
    "consistency": Consistency,
    "gmmn": GMMN,
    "meanflow": MeanFlow,
}

SETTINGS_GROUPS: dict[str, Any] = {kind.group: kind.settings_class for kind in OBJECTIVES.values() if kind.group}
SAMPLERS = tuple(dict.fromkeys(name for kind in OBJECTIVES.values() for name in kind.samplers))


def describe_objective(objective: Objective) -> dict[str, Any] | None:
    """Return the name and settings of `objective` as JSON values, or None if its class is not registered."""
    name = next((name for name, kind in OBJECTIVES.items() if type(objective) is kind), None)
    settings = name and json.loads(json.dumps(asdict(objective), default=float))
    return {"name": name, "settings": settings} if name else None


def rebuild_objective(description: dict[str, Any]) -> Objective:
    """Rebuild an objective from a result of `describe_objective`."""
    try:
        return OBJECTIVES[description["name"]](**description["settings"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"the stored objective is unknown to this version of diffperf: {error}") from error
