"""One-line errors and warnings in place of tracebacks, on streams whose failure does not end a command."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

import torch

from diffperf.runtime.settings import SettingError


class _ErrorTolerantStream:
    """A stream that discards its text once its pipe or terminal is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="replace")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._call_or_discard(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._call_or_discard(self._stream.flush)

    def _call_or_discard(self, method: Callable[..., Any], *arguments: str) -> None:
        try:
            method(*arguments)
        except OSError:
            with open(os.devnull, "w") as null:  # Python's own flush at exit would fail too.
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def handle_user_errors() -> Iterator[None]:
    """Print each warning as one line, and exit with one line on an error that the user can fix."""
    out, err = (_ErrorTolerantStream(stream or io.StringIO()) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            yield
        except (ValueError, OSError, ModuleNotFoundError, FloatingPointError) as error:
            sys.exit(_format_line(format_error(error), error))
        except (MemoryError, RuntimeError) as error:
            # On the CPU, torch raises a plain RuntimeError.
            if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
                raise
            advice = "lower --batch-size, or train with --accumulate or --activation-checkpointing"
            sys.exit(_format_line(f"out of memory; {advice} ({error})", error))
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            sys.exit(130)
        finally:
            out.flush()


def format_error(error: Exception) -> str:
    if isinstance(error, FloatingPointError):  # The trainer's advice names settings.
        error = SettingError(str(error))
    return error.format_with_flags() if isinstance(error, SettingError) else str(error)


def _format_line(text: str, error: BaseException) -> str:
    return "error: " + ". ".join([text, *getattr(error, "__notes__", ())])
