"""Shared by `compress` and `export`: the table of a model before and after."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from lidarpan.cli.terminal import print_table

if TYPE_CHECKING:
    from lidarpan.deploy.comparison import Comparison

DataOverridesArgument = Annotated[list[str] | None, typer.Argument(help="data.key=value, such as data.val_scenes=08.")]
ValidationFramesOption = Annotated[int, typer.Option(min=1, help="The most validation frames to compare on.")]


def print_comparison(headers: Sequence[str], costs: Mapping[str, Sequence[float]], comparison: "Comparison") -> None:
    """Print the (before, after) `costs` by name and then `comparison`, under the two `headers`."""
    rows = [
        [name, f"{before:,.2f}", f"{after:,.2f}", f"× {after / before:.2f}"]
        for name, (before, after) in {**costs, "latency, ms": comparison.latencies_ms}.items()
    ]
    rows += [
        [name, f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}"]
        for name, (before, after) in comparison.scores.items()
    ]
    rows += [[f"{name} preserved", "", f"{fraction:.1%}", ""] for name, fraction in comparison.agreements.items()]
    print_table([f"on {comparison.frame_count:,} frames", *headers, "change"], rows)
