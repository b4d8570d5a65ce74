"""Forward-mode automatic differentiation with a detached tangent: `diffperf.jvp`."""

from diffperf.forward_ad.transform import jvp

__all__ = ["jvp"]
