"""Error attributes, flag names in messages, and escaping of control characters."""

import ast
import logging
import pickle
import re
from pathlib import Path

import pytest

from lidarpan import cli
from lidarpan.errors import ConfigError, FileError, InputError


def test_error_carries_path_and_key_through_pickling():
    error = pickle.loads(pickle.dumps(ConfigError("unknown key.", path="a.yaml", key="train.stpes")))
    assert (error.path, error.key) == (Path("a.yaml"), "train.stpes")
    assert str(error) == "a.yaml: train.stpes: unknown key."
    assert str(FileError("invalid.", path="a.txt", line=3)) == "a.txt, line 3: invalid."
    assert [InputError("empty.", source=source).path for source in ("the points", Path("a"))] == [None, Path("a")]
    assert str(FileError("empty.", path="a.bin")) == "a.bin: empty."


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `intensity_max=255` or `output_directory`.", "Pass --intensity-max 255 or --out."),
        ("Pass `track=True`, `track=False` or `poses='still'`.", "Pass --track, --no-track or --poses still."),
        ("Set `steps`.", "Set `steps`."),
        ("a\x1b[2J\x9b\r\nb\udcff\u202e\n  été", "a\\x1b[2J\\x9b\\r\\nb\\udcff\\u202e\n  été"),
    ],
    ids=["values", "switches", "no such flag", "control characters"],
)
def test_library_messages_are_formatted_for_the_running_command(lidarpan, monkeypatch, message, expected):
    def run_command(intensity_max: float = 1, out: str = "", track: bool = False, poses: str = ""):
        logging.getLogger("lidarpan").warning(message)
        raise InputError(message)

    monkeypatch.setitem(cli.COMMANDS, "infer", run_command)
    assert lidarpan("infer", "--track") == (1, f"{expected}\n", f"Error: {expected}\n")


def test_library_messages_name_no_flags():
    package_directory = Path(cli.__file__).parents[1]
    flag_messages = []
    for path in package_directory.rglob("*.py"):
        if "cli" in path.relative_to(package_directory).parts:
            continue
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                text = re.sub(r"'lidarpan [^']*'", "", node.value)  # a complete command line may be quoted
                if re.search(r" --[a-z]|^--[a-z-]+ ", text):
                    flag_messages.append((path.name, node.value))
    assert not flag_messages
