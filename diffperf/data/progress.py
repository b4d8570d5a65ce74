"""Progress bars for the preparation of data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextmanager
def show_progress(description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on standard error, and yield a function that advances it by a number of items."""
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total, completed=completed))
