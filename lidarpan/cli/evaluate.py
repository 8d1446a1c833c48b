"""The `evaluate` command."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import lidarpan
from lidarpan.cli.options import (
    AllowImportOption,
    DeviceOption,
    ModelOption,
    OverwriteOption,
    SplitOption,
    TtaOption,
    parse_data_settings,
)
from lidarpan.cli.terminal import console, print_table, print_written_paths, show_progress
from lidarpan.errors import InputError
from lidarpan.utils.filesystem import write_atomically
from lidarpan.utils.logging import log_once
from lidarpan.utils.outputs import check_pictures, check_replaceable, read_json_object

if TYPE_CHECKING:
    from lidarpan.metrics import Scorer
    from lidarpan.models.spec import ModelSpec


def _split_metric_name(name: str) -> tuple[str, str]:
    """Split `name` into a table row and column.

    A row has at most two components, so that `car/3d/easy/AP11` is in the same row as `car/3d/easy`.
    """
    *row_parts, column = name.split("/", 2)
    return "/".join(row_parts), column


def _format_metric(name: str, value: float) -> str:
    is_count = name.rpartition("/")[2] in ("objects", "misses", "false_boxes", "id_switches")
    return f"{value:,.0f}" if is_count else f"{value:.3f}"


def _print_metrics(metrics: dict[str, float]) -> None:
    """For each group in `metrics`, print a line of overall values and a table of those named GROUP/ROW/COLUMN."""
    for group in dict.fromkeys(name.split("/")[0] for name in metrics):
        group_metrics = {
            name.split("/", 1)[1]: value for name, value in metrics.items() if name.startswith(f"{group}/")
        }
        overall = "  ".join(
            f"{name} {_format_metric(name, value)}" for name, value in group_metrics.items() if "/" not in name
        )
        console.print(f"\n{group}  {overall}", style="bold")
        cells = {
            _split_metric_name(name): _format_metric(name, value)
            for name, value in group_metrics.items()
            if "/" in name
        }
        rows, columns = (dict.fromkeys(cell_key[axis] for cell_key in cells) for axis in range(2))
        if cells:
            print_table(["", *columns], ([row, *(cells.get((row, key), "n/a") for key in columns)] for row in rows))


def _is_metrics_file(path: Path) -> bool:
    """Return whether `path` has the form that --json writes: one flat object of numbers named GROUP/NAME."""
    values = read_json_object(path)
    return bool(values) and all("/" in name and isinstance(value, int | float) for name, value in values.items())


def _score_with_result_taxonomy(
    score_results: Callable[..., "Scorer"], model: str | None, allow_import: list[str] | None
) -> "Scorer":
    """Call `score_results` with the taxonomy of `model`.

    If `model` is None, use the dataset's taxonomy, or the starter model's if the saved results have its classes.
    """
    from lidarpan.io.result_arrays import UnknownClassError
    from lidarpan.io.results import result_taxonomy

    def score_with_spec(spec: "ModelSpec") -> "Scorer":
        from lidarpan.inference.evaluation import open_for_model

        return score_results(opener=partial(open_for_model, spec=spec))

    if model:
        return score_with_spec(lidarpan.load(model, device="cpu", allow_import=allow_import or ()).spec)
    try:
        return score_results()
    except UnknownClassError as error:
        assert error.path is not None
        starter_spec = lidarpan.load(device="cpu").spec
        if result_taxonomy(error.path.parent, error.path.stem).classes != starter_spec.taxonomy.classes:
            raise
    log_once("The results have the starter model's classes, so the labels are mapped onto those.")
    return score_with_spec(starter_spec)


def evaluate_model(
    data: Annotated[list[str], typer.Option(help="A dataset directory, or 'simulated'.", show_default=False)],
    overrides: Annotated[list[str] | None, typer.Argument(help="data.key=value, such as data.val_scenes=08.")] = None,
    model: ModelOption = None,
    predictions: Annotated[
        Path | None,
        typer.Option(
            help="Saved results to score, in lidarpan's or the dataset's format; with --model, in its classes."
        ),
    ] = None,
    split: SplitOption = "val",
    json_file: Annotated[Path | None, typer.Option("--json", help="Write every score to this file.")] = None,
    plots: Annotated[Path | None, typer.Option(help="A directory for PR curves and the confusion matrix.")] = None,
    overwrite: OverwriteOption = False,
    track: Annotated[bool, typer.Option("--track", help="Also track boxes, and score MOTA and id switches.")] = False,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="With --track, the minimum box score.")] = 0.3,
    tta: TtaOption = False,
    device: DeviceOption = None,
    allow_import: AllowImportOption = None,
) -> None:
    """Score a model, or saved predictions, on a dataset."""
    from lidarpan.datasets.official import save_plots, score_saved, scorer_for
    from lidarpan.datasets.official.plots import PLOT_NAMES
    from lidarpan.inference.tracking_metric import TrackingMetric

    if name := next((override for override in overrides or () if "=" not in override), None):
        raise InputError(
            f"'{name}' is not a data.key=value override. Give a model as --model, and a dataset as --data."
        )
    if json_file:
        check_replaceable(json_file, _is_metrics_file, input_paths=[predictions, model], overwrite=overwrite)
    if plots:
        check_pictures(plots, PLOT_NAMES, overwrite=overwrite)
    settings = parse_data_settings(data, overrides or ())
    scores_without_images: dict[str, float] = {}
    scoring_progress = partial(show_progress, description="Scoring")
    pretraining_metrics = {}
    if predictions:
        metric_factories = [partial(TrackingMetric, min_score=min_score)] if track else []
        score_results = partial(
            score_saved, settings, split, predictions, scoring_progress, extra_metrics=metric_factories
        )
        scorer = _score_with_result_taxonomy(score_results, model, allow_import)
    else:
        from lidarpan.inference import evaluation
        from lidarpan.inference.predictor import resolve_model_path
        from lidarpan.models.outputs import DEPTH_MAPS
        from lidarpan.training.pretraining import has_supervised_heads, score_pretraining

        predictor = lidarpan.load(model, device=device, tta=tta, allow_import=allow_import or ())
        dataset = evaluation.open_for_model(settings, split, predictor.spec)
        if predictor.spec.is_pretraining:
            network = lidarpan.load_model(resolve_model_path(model), allow_import or ()).to(predictor.device)
            pretraining_metrics = score_pretraining(network, dataset, scoring_progress(range(len(dataset))))
        elif not dataset.info.labels and DEPTH_MAPS.name not in predictor.network.producers:
            raise InputError(f"the {split} split of {data[0]} has no labels. Use another --split.")
        scorer = scorer_for(dataset)
        if track:
            scorer.metrics += (TrackingMetric(dataset, min_score),)
        frame_indices = scoring_progress(range(len(dataset))) if has_supervised_heads(predictor.network) else ()
        for frame in evaluation.predict_samples_for_scoring(predictor, dataset, frame_indices):
            scorer.update(*frame)
        if evaluation.has_scores_without_images(predictor.spec, dataset):
            indices = show_progress(range(len(dataset)), description="Scoring without images")
            lidar_scores = evaluation.evaluate_predictor(predictor, dataset, indices, use_images=False).compute()
            scores_without_images = evaluation.prefix_scores_without_images(lidar_scores)
    if not (metrics := pretraining_metrics | scorer.compute()):
        raise InputError(
            f"{data[0]} has labels for none of the model's tasks. Give a dataset with labels for one of them."
        )
    _print_metrics(metrics)
    if overall_scores := [
        f"{name.partition('/')[2]} {_format_metric(name, value)}"
        for name, value in scores_without_images.items()
        if name.count("/") == 2
    ]:
        console.print(f"\nwithout images  {'  '.join(overall_scores)}", style="bold")
    if json_file:
        with write_atomically(json_file) as temporary_path:
            temporary_path.write_text(json.dumps(metrics | scores_without_images, indent=1) + "\n", encoding="utf-8")
    for path in save_plots(scorer, plots) if plots else ():
        print_written_paths([path])
