"""Shows the parameters that library messages name in backticks as the flags of the running command."""

import re
from typing import Any

from typer.core import TyperCommand

FLAG_BY_PARAMETER = {
    "camera_sources": "--camera",
    "formats": "--write",
    "frame_stride": "--every",
    "output_directory": "--out",
    "output_path": "--out",
    "rate_hz": "--rate",
    "use_images": "--images",
}
"""Library parameters whose flag is not their own name with hyphens."""

_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`]+))?`")
_command_flags = set[str]()


class FlagRecordingCommand(TyperCommand):
    """Records its flags for `replace_parameters` when it is invoked."""

    def invoke(self, ctx: Any) -> Any:
        _command_flags.clear()
        _command_flags.update(flag for parameter in self.params for flag in parameter.opts)
        return super().invoke(ctx)


def _format_flag(match: re.Match[str]) -> str:
    name, value = match.groups()
    flag = FLAG_BY_PARAMETER.get(name, f"--{name.replace('_', '-')}")
    if flag not in _command_flags:
        return match[0]
    if value == "False":
        return f"--no-{flag[2:]}"
    return flag if value in (None, "True") else " ".join([flag, value.strip("[]").strip("'\"")])


def replace_parameters(message: str) -> str:
    """Return `message` with `columns=4` as --columns 4, `resume=True` as --resume and `topic` as --topic.

    A parameter for which the running command has no flag is unchanged.
    """
    return _PARAMETER_PATTERN.sub(_format_flag, message)
