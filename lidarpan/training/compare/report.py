"""The results of a comparison, as a table, as JSON and as a plot."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from lidarpan.config import Settings
from lidarpan.training.compare.tasks import Task
from lidarpan.utils.filesystem import write_atomically

SINGLE_TASK_LABEL = "alone"


class RunResult(Settings):
    """The measurements of one trained model, or of all single-task models of a seed combined."""

    scores: dict[str, float]
    """By head."""
    frames: int
    """The number of frames scored."""
    steps: int
    training_s: float
    parameters: int
    latency_ms: float

    @classmethod
    def from_single_task_results(cls, results: Sequence["RunResult"]) -> "RunResult":
        """Merge the scores of the single-task `results`, and sum their costs."""
        return cls(
            scores={head: score for result in results for head, score in result.scores.items()},
            frames=results[0].frames,
            steps=results[0].steps,
            training_s=sum(result.training_s for result in results),
            parameters=sum(result.parameters for result in results),
            latency_ms=sum(result.latency_ms for result in results),
        )


def _format_percent(fractions: Sequence[float], sign: str = "") -> str:
    if not fractions:
        return "n/a"
    mean = f"{100 * fmean(fractions):{sign}.1f}".replace("-", "−")
    return f"{mean} ± {100 * stdev(fractions):.1f}" if len(fractions) > 1 else mean


def _format_markdown_table(rows: Iterable[Sequence[str]]) -> str:
    """Format `rows` as a Markdown table, padded so that it also aligns in a terminal."""
    first_column, *other_columns = zip(*rows, strict=True)
    columns = [[cell.ljust(max(map(len, first_column))) for cell in first_column]]
    columns += [[cell.rjust(max(map(len, column))) for cell in column] for column in other_columns]
    lines = [f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True)]
    separator = "|".join("-" * (len(column[0]) + 1) + (":" if index else "-") for index, column in enumerate(columns))
    return "\n".join([lines[0], f"|{separator}|", *lines[1:]])


@dataclass(frozen=True)
class Report:
    tasks: Sequence[Task]
    seeds: Sequence[int]
    single_task_results: Sequence[RunResult]
    """For each seed."""
    joint_results: Mapping[str, Sequence[RunResult]]
    """By balancer, for each seed."""

    @property
    def results_by_model(self) -> dict[str, Sequence[RunResult]]:
        return {SINGLE_TASK_LABEL: self.single_task_results, **self.joint_results}

    @property
    def gain_heads(self) -> list[str]:
        """The heads included in the relative gain, which is undefined for a single-task score of 0."""
        return [
            task.head for task in self.tasks if all(result.scores[task.head] for result in self.single_task_results)
        ]

    def compute_gains(self, balancer: str) -> list[float]:
        """Return each seed's mean over tasks of joint / single-task − 1 for `balancer`; empty without heads."""
        pairs = zip(self.joint_results[balancer], self.single_task_results, strict=True) if self.gain_heads else ()
        return [
            fmean(joint.scores[head] / single_task.scores[head] - 1 for head in self.gain_heads)
            for joint, single_task in pairs
        ]

    def _format_row(self, name: str) -> list[str]:
        results = self.results_by_model[name]
        cells = [name, *(_format_percent([result.scores[task.head] for result in results]) for task in self.tasks)]
        cells.append("" if name == SINGLE_TASK_LABEL else _format_percent(self.compute_gains(name), "+"))
        for cost_name, unit in (("training_s", " s"), ("parameters", ""), ("latency_ms", " ms")):
            model_cost, baseline_cost = (
                fmean(getattr(result, cost_name) for result in group) for group in (results, self.single_task_results)
            )
            cells.append(f"{model_cost:,.0f}{unit} ({model_cost / baseline_cost:.2f}×)")
        return cells

    def _describe_setup(self) -> str:
        seeds = f"means ± standard deviations over {len(self.seeds)} seeds" if len(self.seeds) > 1 else "one seed"
        result = self.single_task_results[0]
        return f"{result.steps:,} steps a model, {result.frames:,} validation frames, {seeds}"

    def to_markdown(self) -> str:
        """Return the table and its legend in Markdown."""
        headings = ["Model", *(task.head for task in self.tasks), "Gain, %", "Training", "Parameters", "Latency"]
        legend = [
            f"{self._describe_setup()}.",
            f"Scores, in %: {', '.join(f'`{task.metric}`' for task in self.tasks)}.",
            f"`{SINGLE_TASK_LABEL}` is one model for each task, with their costs added up.",
            "The gain is the mean over tasks of joint / alone − 1.",
        ]
        if excluded_heads := [f"`{task.head}`" for task in self.tasks if task.head not in self.gain_heads]:
            legend.append(f"It excludes {', '.join(excluded_heads)}: the single-task score is 0. Train for more steps.")
        return "\n".join(
            [_format_markdown_table([headings, *map(self._format_row, self.results_by_model)]), "", *legend]
        )

    def save_files(self, directory: Path) -> list[Path]:
        """Write comparison.md, comparison.json and comparison.png to `directory`, and return their paths."""
        from lidarpan.viz.comparison import save_comparison

        table_path, json_path, plot_path = paths = [
            directory / f"comparison.{suffix}" for suffix in ("md", "json", "png")
        ]
        gains = {balancer: self.compute_gains(balancer) for balancer in self.joint_results}
        values = {
            "metrics": {task.head: task.metric for task in self.tasks},
            "seeds": list(self.seeds),
            "models": {
                name: [result.model_dump() for result in results] for name, results in self.results_by_model.items()
            },
            "gains": gains,
        }
        for path, text in ((table_path, self.to_markdown()), (json_path, json.dumps(values, indent=1))):
            with write_atomically(path) as temporary_path:
                temporary_path.write_text(text + "\n", encoding="utf-8")

        scores = {
            f"{task.head}\n{task.metric}, %": [
                [100 * entry.scores[task.head] for entry in row] for row in self.results_by_model.values()
            ]
            for task in self.tasks
        }
        if self.gain_heads:
            scores["Mean relative\ngain, %"] = [[0.0], *([100 * entry for entry in row] for row in gains.values())]
        costs = {
            title: [[getattr(entry, cost_name) / scale for entry in row] for row in self.results_by_model.values()]
            for title, cost_name, scale in (
                ("Training, s", "training_s", 1),
                ("Parameters, millions", "parameters", 1e6),
                ("Latency, ms", "latency_ms", 1),
            )
        }
        title = f"Joint against alone: {self._describe_setup()}"
        save_comparison(list(self.results_by_model), scores, costs, title, plot_path)
        return paths
