"""Deduplicated log messages and progress bars."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache

from rich.console import Console


@cache
def log_once(message: str, level: int = logging.WARNING) -> None:
    """Log `message` at `level` once per process, where each split or frame would otherwise repeat it."""
    logging.getLogger(__name__).log(level, message)


def iterate_with_progress[Item](
    items: Sequence[Item], description: str, console: Console | None = None
) -> Iterable[Item]:
    """Iterate over `items` with a progress bar labeled `description`, if `console` (default: stderr) is a terminal."""
    from rich.progress import track

    console = console or Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=len(items) < 2 or not console.is_terminal)
