"""Run a suite of benchmarks beside their peers: `python benchmarks/run.py backbone --data DIRECTORY --json FILE`."""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lidarpan.cli.terminal import print_table
from lidarpan.utils.filesystem import write_atomically

Suite = Literal[
    "backbone", "cpu", "tiles", "scaling", "model", "family", "commands", "images",
    "augment", "metrics", "files", "sequences", "viewing", "export", "spconv_adapter", "host", "bev_pool",
    "triton_peers", "int8", "workflow",
]  # fmt: skip


def _format_ms(milliseconds: float | None) -> str:
    return "not measured" if milliseconds is None else f"{milliseconds:,.{1 + (milliseconds < 10)}f}"


def print_rows(rows: list[Any]) -> None:
    """Print the `rows` of a suite as a table."""
    table = []
    for row in rows:
        ours_ms = row["ours_ms"]
        peer_ms = row["peer_ms"]
        ratio = f"{peer_ms / ours_ms:.1f}×" if ours_ms and peer_ms else ""
        peer_columns = [row["peer"], _format_ms(peer_ms), ratio] if row["peer"] else []
        memory = " against ".join(f"{row[key]:,.0f}" for key in ("ours_mib", "peer_mib") if row.get(key))
        table.append([row["case"], row["device"], _format_ms(ours_ms), memory, *peer_columns])
    print_table(["case", "device", "ours, ms", "MiB", "peer", "peer, ms", "ratio"], table)


def main(
    suite: Suite,
    data: Annotated[
        Path | None,
        typer.Option(exists=True, help="Holds kitti/, nuscenes/ and semantickitti/.", show_default="simulated scans"),
    ] = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the rows to this file.")] = None,
) -> None:
    rows = list(import_module(f"benchmarks.{suite}").run(data))
    print_rows(rows)
    if json_file:
        with write_atomically(json_file) as path:
            path.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    typer.run(main)
