"""`diffperf.patch`, which runs an existing model on the fused ops. See docs/patch.md."""

from diffperf.patching.reporting import report
from diffperf.patching.swap import patch

__all__ = ["patch", "report"]
