"""Fuzzing helpers. Corrupt files are read in a subprocess, which limits memory and CPU time and isolates crashes."""

import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

EDGE_CASE_TOKENS = [
    b"0",
    b"-1",
    b"19999999",
    b"4294967295",
    b"9" * 30,
    b"1e999",
    b"nan",
    b"",
    b'"',
    b"#",
    b"\xff",
    "²".encode(),
]


def corrupt_bytes(content, rng):
    """Return a mutated copy of `content`, mostly changed near either end, where headers and tables are."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        header_offset = int(rng.integers(min(len(content), 700) + 1))
        offset = rng.choice(
            [header_offset, header_offset, len(content) - header_offset // 20, rng.integers(len(content) + 1)]
        )
        match rng.integers(6):
            case 0:
                content[offset : offset + 1] = rng.bytes(1)
            case 1:
                content[offset : offset + 4] = [b"\xff" * 4, bytes(4), b"\xff\xff\xff\x7f", rng.bytes(4)][
                    rng.integers(4)
                ]
            case 2:
                del content[offset : offset + rng.choice([1, 9, 10**6])]
            case 3:
                content[offset:offset] = content[header_offset : header_offset + 40]
            case 4:
                content[offset : offset + 1] = [bytes([code]) for code in b"\n\r ,;\t."][rng.integers(7)]
            case _ if token := re.search(rb"[\w.]+", bytes(content[offset:])):
                content[offset + token.start() : offset + token.end()] = EDGE_CASE_TOKENS[
                    rng.integers(len(EDGE_CASE_TOKENS))
                ]
    return content


def limit_resources(cpu_seconds):
    """Limit the address space to 256 MiB above its current size, and CPU time to `cpu_seconds`."""
    import resource

    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**28, used_bytes + 2**28))
    resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
    warnings.simplefilter("error", RuntimeWarning)


def run_in_subprocess(module, *arguments):
    if sys.platform != "linux":
        pytest.skip("resource limits require Linux")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"RAYON_NUM_THREADS": "1"}
    process = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "Traceback" not in process.stderr and "panicked" not in process.stderr, (
        process.stderr
    )
