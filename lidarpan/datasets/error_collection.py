"""Collects errors about unreadable files so that a check can list them all. Elsewhere the first error is raised."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lidarpan.errors import InputError

_collected_errors: ContextVar[dict[str, str] | None] = ContextVar("problems", default=None)


@contextmanager
def collect_errors() -> Iterator[dict[str, str]]:
    """Yield a dict that receives the messages that `capture_error` records, keyed by the path that starts each one."""
    errors: dict[str, str] = {}
    token = _collected_errors.set(errors)
    try:
        yield errors
    finally:
        _collected_errors.reset(token)


@contextmanager
def capture_error() -> Iterator[None]:
    """Wrap the processing of one file or frame.

    Inside `collect_errors` its error is recorded; otherwise it is raised.
    """
    try:
        yield
    except (InputError, OSError) as error:
        if (errors := _collected_errors.get()) is None:
            raise
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)
        errors.setdefault(message.partition(": ")[0].partition(", line ")[0], message)
