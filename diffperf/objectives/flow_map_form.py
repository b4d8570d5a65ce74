"""The interface that `diffperf.convert` needs from an objective that learns a flow map between two times.

Such an objective has the settings `t_max`, `second_time` and `time_scale`. Its random inputs are (t, ..., noise), and a
property gives the standard deviation of that noise. One method returns the coefficients below for a time, and another
the time at which the data has the noise level `sigma`, or None if that is beyond `t_max`.
"""

from typing import NamedTuple

from torch import Tensor


class FlowMapForm(NamedTuple):
    """With D for the clean sample and ε for unit noise, the network's input is `signal` D + `spread` ε.

    Its flow map is DDIM's step, to any time, if it returns `data` D + `noise` ε. No coefficient divides by t.
    """

    signal: Tensor
    spread: Tensor
    data: Tensor
    noise: Tensor
