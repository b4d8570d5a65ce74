"""Ending a run early, on a signal or at its time limit."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Job schedulers announce preemption or a time limit with one of the last three.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU)
_WARMUP_STEPS = 3  # They compile and allocate, so the estimate excludes their time.


@contextmanager
def defer_stop_signals() -> Iterator[list[int]]:
    """Collect the stop signals in a list, repeats included: launchers send them more than once."""
    received: list[int] = []
    hangups_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # As under nohup.
    caught = [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and hangups_ignored)]
    previous_handlers = {number: signal.signal(number, lambda number, _: received.append(number)) for number in caught}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


class Deadline:
    def __init__(self, minutes: float) -> None:
        self._end = time.monotonic() + 60 * minutes
        self._timestamps: list[tuple[int, float]] = []

    def get_remaining_minutes(self) -> float:
        """Return the time limit for a resumed run, which is positive so that the run can take its last step."""
        return max((self._end - time.monotonic()) / 60, 1e-6)

    def estimate_last_step(self, step: int) -> int:
        """Return the step at which the time limit will be reached, or 0 during the warm-up. Call after each step."""
        now = time.monotonic()
        if now >= self._end:
            return step
        if len(self._timestamps) < _WARMUP_STEPS:
            self._timestamps.append((step, now))
            return 0
        first_step, first_time = self._timestamps[-1]
        return step + math.floor((self._end - now) * (step - first_step) / (now - first_time))
