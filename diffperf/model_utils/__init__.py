"""Utilities for any network, in training and in sampling: conditions, modes, state and normalisation statistics."""

from diffperf.model_utils.conditions import Conditions  # noqa: F401
from diffperf.model_utils.forward import bind_conditions, bind_guidance, call_network, find_module_attribute, time_dtype  # noqa: F401
