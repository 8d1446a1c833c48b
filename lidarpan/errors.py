"""Exceptions for invalid user input.

Library messages and log records never name a command-line flag. They name a parameter in backticks, as `columns` or
`columns=4`, and a command that has such an option prints its flag instead: --columns, or --columns 4.
"""

from pathlib import Path


class InputError(ValueError):
    """An invalid file, path, argument or config. The message gives the remedy; commands print no traceback.

    `path` is the file or directory at fault, `line` a line number in it, and `key` a dotted config key. Those that are
    given precede `message`, unless `prefix` is False: `FileError("empty.", path="a.bin")` reads "a.bin: empty."
    `source` stands for `path` where the data may not come from a file, such as "the command line"; a `Path` is both.
    """

    def __init__(
        self,
        message: str,
        *,
        path: str | Path | None = None,
        source: object = None,
        line: int | None = None,
        key: str | None = None,
        prefix: bool = True,
    ) -> None:
        super().__init__(message)
        path = source if isinstance(source, Path) else path
        self.path = None if path is None else Path(path)
        self.line = line
        self.key = key
        self._source = None if source is None else str(source)
        self._has_prefix = prefix

    def __str__(self) -> str:
        if not self._has_prefix:
            return super().__str__()
        location = self.path or self._source
        parts = (location if self.line is None else f"{location}, line {self.line}", self.key, *self.args)
        return ": ".join(str(part) for part in parts if part)


class FileError(InputError):
    """The file or directory `path` is missing, unreadable, corrupt or in an unsupported format."""


class OutputConflictError(FileError):
    """Writing to `path` would replace an input, another source's result, or a file that lidarpan did not write."""


class ConfigError(InputError):
    """The config key `key` is unknown or has an invalid value. `path` is the config file, if there is one."""


class MissingDependencyError(InputError):
    """An optional package is not installed. The message gives the install command."""
