"""Progress callbacks."""

from collections.abc import Callable

ProgressCallback = Callable[[float], None]
"""Called with the completed fraction of a task, from 0 to 1."""


def ignore_progress(fraction: float) -> None:
    """No-op progress callback."""


def scale_progress(progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """Return a callback that maps a subtask's progress to the range from `start` to `end`."""
    return lambda fraction: progress(start + fraction * (end - start))
