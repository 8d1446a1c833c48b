"""Run each part of the check in a process of its own, with a timeout."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

ROOT = Path(__file__).resolve().parents[2]
RESULT_VARIABLE = "LIDARPAN_CHECK_RESULT"
"""The environment variable that names the JSON file in which a part may store its result."""
MAX_OUTPUT_CHARACTERS = 60_000


@dataclass(frozen=True)
class Part:
    name: str
    command: list[str]
    timeout_s: float


@dataclass(frozen=True)
class PartReport:
    name: str
    status: Literal["passed", "failed", "timed out"]
    seconds: float
    result: Any
    """The last result that the part stored, also if it failed later."""
    output: str


def run_part(part: Part, deadline: float, thread_count: int) -> PartReport:
    """Run `part` on `thread_count` CPU threads until it exits, times out or reaches the monotonic time `deadline`."""
    start = time.monotonic()
    with TemporaryDirectory() as directory:
        result_path = Path(directory, "result.json")
        output_path = Path(directory, "output.txt")
        import_paths = [str(ROOT), str(ROOT / "ops"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            RESULT_VARIABLE: str(result_path),
            "PYTHONPATH": os.pathsep.join(import_paths),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": str(thread_count),
        }
        with output_path.open("w") as output:
            process = subprocess.Popen(
                part.command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        status: Literal["passed", "failed", "timed out"]
        try:
            status = "failed" if process.wait(min(part.timeout_s, max(deadline - start, 0))) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # includes test and loader workers
            process.wait()
        result = json.loads(result_path.read_text(encoding="utf-8")) if result_path.exists() else None
        text = output_path.read_text(encoding="utf-8", errors="replace")
    return PartReport(part.name, status, round(time.monotonic() - start, 1), result, text[-MAX_OUTPUT_CHARACTERS:])
