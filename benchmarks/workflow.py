"""The commands that read or write a dataset, as whole processes on the CPU, from simulated scans to an exported model.

Each runs once for each size, after a pass that compiles the kernels.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.timing import Row

FRAME_COUNTS = (10, 200)
COMMANDS = (
    "simulate --out scans --seed 7 --frames {frame_count}",
    "infer scans/points --out results --no-picture --device cpu",
    "infer scans/points --out dataset --write dataset --device cpu",
    "check dataset",
    "export-boxes dataset --tool sustechpoints --out project",
    "import-boxes project --data imported",
    "train lidarmultinet-tiny --data dataset --steps 20 --out run train.validations=1 train.device=cpu",
    "evaluate --data dataset --device cpu",
    "view --data dataset --out page.html",
    "compress starter --data dataset --steps 20 --device cpu",
    "export starter-compressed.safetensors --int8 --data dataset",
)
_LAUNCHER = [sys.executable, "-c", "from lidarpan.cli import main; main()"]


def _measure_commands(frame_count: int) -> list[Row]:
    rows = []
    with TemporaryDirectory() as directory:
        for template in COMMANDS:
            command = template.format(frame_count=frame_count)
            start = time.perf_counter()
            subprocess.run([*_LAUNCHER, *command.split()], cwd=directory, check=True, stdout=subprocess.DEVNULL)
            time_ms = 1e3 * (time.perf_counter() - start)
            case = f"{frame_count} frames: {command}"
            rows.append(Row(case=case, device="cpu", ours_ms=time_ms, peer=None, peer_ms=None))
    return rows


def run(data: Path | None) -> Iterator[Row]:
    """Yield a row for each command and size. `data` is not used."""
    _measure_commands(FRAME_COUNTS[0])
    for frame_count in FRAME_COUNTS:
        yield from _measure_commands(frame_count)
