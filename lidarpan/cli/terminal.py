"""Console output of the commands. User-supplied text is never parsed as rich markup or terminal codes."""

import logging
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from lidarpan.cli.flags import replace_parameters
from lidarpan.utils.logging import iterate_with_progress

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates that stand for undecodable bytes.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(value: object) -> str:
    """Return `str(value)` with each control character, newlines included, as its Python escape sequence."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(value))


def format_message(message: str) -> str:
    """Return a library `message` for the terminal. Only a newline that starts an indented line is kept."""
    return "\n  ".join(map(escape_controls, replace_parameters(message).split("\n  ")))


class _EscapingConsole(Console):
    """Escapes the control characters of every string that it prints, except newlines."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str("\n".join(map(escape_controls, text.split("\n"))), **options)


console = _EscapingConsole(markup=False, highlight=False, emoji=False, soft_wrap=True)
error_console = _EscapingConsole(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
show_progress = partial(iterate_with_progress, console=console)


class ConsoleLogHandler(logging.Handler):
    """Prints log records to the console, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(format_message(record.getMessage()), style="yellow" if record.levelno > logging.INFO else None)


def print_error(error: Exception) -> None:
    """Print `error` to stderr as one message, without a traceback."""
    if isinstance(error, OSError):
        path_prefix = f"{error.filename}: " if error.filename else ""
        error = Exception(
            f"{path_prefix}{error.strerror or error}. Check the path, its permissions and the free space."
        )
    error_console.print(Text("Error:", "bold red"), format_message(str(error)))


def print_written_paths(paths: Iterable[Path]) -> None:
    """Print that the files `paths` were written."""
    console.print(f"Wrote {', '.join(map(escape_controls, paths))}")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` under `headers`. The first column is left-aligned and the others are right-aligned."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for column_index, header in enumerate(headers):
        table.add_column(Text(escape_controls(header)), justify="right" if column_index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_controls(cell)) for cell in row))
    console.print(table, soft_wrap=False)
