"""Selection of a dataset's benchmark, and scoring of saved predictions."""

from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name

from lidarpan.datasets.base import Dataset, Split
from lidarpan.datasets.official.benchmark import Benchmark, ProgressWrapper
from lidarpan.datasets.official.kitti import score_text_results
from lidarpan.datasets.official.submission import Submission
from lidarpan.datasets.opening import DataSettings, open_dataset
from lidarpan.errors import FileError, InputError
from lidarpan.io.result_records import ResultIndex
from lidarpan.io.results import read_result
from lidarpan.metrics import Metric, Scorer

BENCHMARKS = {
    "argoverse2": "lidarpan.datasets.official.argoverse2:Argoverse2Benchmark",
    "kitti": "lidarpan.datasets.official.kitti:KittiBenchmark",
    "lyft": "lidarpan.datasets.official.lyft:LyftBenchmark",
    "nuscenes": "lidarpan.datasets.official.nuscenes:NuScenesBenchmark",
    "semantickitti": "lidarpan.datasets.official.semantickitti:SemanticKittiBenchmark",
    "waymo": "lidarpan.datasets.official.waymo:WaymoBenchmark",
}
"""By layout. Each is imported only for its own data."""

_RESULT_SUFFIXES = (".json", ".npz")


def _create_benchmark(dataset: Dataset) -> Benchmark:
    has_benchmark = dataset.reader is not None and dataset.reader.layout in BENCHMARKS
    return resolve_name(BENCHMARKS[dataset.info.layout])(dataset) if has_benchmark else Benchmark(dataset)


def scorer_for(dataset: Dataset) -> Scorer:
    """Return a new scorer for `dataset`, which scores the tasks that both samples and predictions have."""
    return _create_benchmark(dataset).build_scorer()


def submission_for(
    dataset: Dataset,
    folder: str | Path,
    *,
    overwrite: bool = False,
    uses_lidar: bool = True,
    uses_cameras: bool = False,
) -> Submission:
    """Return a writer of the leaderboard files of `dataset`, in the directory `folder`.

    It replaces only the files of an earlier submission, unless `overwrite` is set. `uses_lidar` and `uses_cameras` are
    the sensors that the predictions come from, which nuScenes' files declare.
    """
    submission = _create_benchmark(dataset).create_submission(Path(folder))
    submission.overwrite = overwrite
    submission.uses_lidar = uses_lidar
    submission.uses_cameras = uses_cameras
    return submission


def _find_result_name(dataset: Dataset, index: int, frame_name: str, results: ResultIndex) -> str:
    """Return the name of the result of frame `index`: the one predicted from its scan file, or else `frame_name`."""
    if dataset.reader is None:
        return frame_name
    return results.find_name(dataset.reader.get_frame_files(index)[0], frame_name)


def _has_results(dataset: Dataset, directory: Path, results: ResultIndex) -> bool:
    """Return whether any frame has a lidarpan result file. Only a reader gives names without loading frames."""
    if dataset.reader is None or not directory.is_dir():
        return directory.is_dir()
    names = (
        _find_result_name(dataset, index, dataset.reader.get_sample_name(index), results)
        for index in range(len(dataset))
    )
    return any((directory / f"{name}{suffix}").is_file() for name in names for suffix in _RESULT_SUFFIXES)


def _score_results(
    dataset: Dataset, directory: Path, results: ResultIndex, scorer: Scorer, progress: ProgressWrapper
) -> None:
    first_frame: tuple[str, set[str]] | None = None
    for index in progress(range(len(dataset))):
        sample = dataset[index]
        name = _find_result_name(dataset, index, sample.name, results)
        prediction = read_result(directory, name, dataset.info.taxonomy, low_score_boxes=True)
        prediction = prediction.translate_origin(sample.origin, inverse=True).rotate_z(-sample.heading)
        tasks = {task for task in ("boxes", "semantic", "instance", "bev") if getattr(prediction, task) is not None}
        first_frame = first_frame or (name, tasks)
        if mismatched_tasks := tasks ^ first_frame[1]:
            complete_frame, incomplete_frame = (
                (name, first_frame[0]) if min(mismatched_tasks) in tasks else (first_frame[0], name)
            )
            file = directory / f"{incomplete_frame}{'.json' if min(mismatched_tasks) == 'boxes' else '.npz'}"
            raise FileError(
                f"{file} is missing or lacks '{min(mismatched_tasks)}', which {complete_frame} has. "
                "Predict that frame again.",
                path=file,
                prefix=False,
            )
        scorer.update(index, sample, prediction)


def score_saved(
    settings: DataSettings,
    split: Split,
    path: str | Path,
    progress: ProgressWrapper = iter,
    opener: Callable[[DataSettings, Split], Dataset] = open_dataset,
    extra_metrics: Sequence[Callable[[Dataset], Metric]] = (),
) -> Scorer:
    """Score the predictions at `path` against `split` of the dataset in `settings`, and return the scorer.

    `path` is a directory of result files, or a directory or file in the benchmark's format, and must cover every frame.
    `progress` wraps the iteration over frames. `opener` opens the dataset in the taxonomy of the results.
    `extra_metrics` are metric factories, and require result files.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileError("no such file or directory. Give the one that holds the predictions.", path=path)
    if split != "test" and not extra_metrics and (scorer := score_text_results(settings, split, path, progress)):
        return scorer
    # Past sweeps carry no labels, and reading them would take most of the time.
    sources = tuple(source.model_copy(update={"sweeps": 1}) for source in settings.sources)
    dataset = opener(settings.model_copy(update={"sources": sources}), split)
    if not dataset.info.labels:
        raise InputError(f"the {split} split has no labels to score {path} against. Use another split.")
    benchmark = _create_benchmark(dataset)
    scorer = benchmark.build_scorer()
    scorer.metrics += tuple(create_metric(dataset) for create_metric in extra_metrics)
    results = ResultIndex(path)
    if _has_results(dataset, path, results):
        _score_results(dataset, path, results, scorer, progress)
    elif extra_metrics or not benchmark.score_submission(path, progress):
        name = dataset.reader.get_sample_name(0) if dataset.reader else "NAME"
        raise FileError(
            f"no predictions for the {split} split. Give a directory with files such as {name}.json or "
            f"{name}.npz{'' if extra_metrics else benchmark.format_hint}. 'lidarpan infer --data' writes such files.",
            path=path,
        )
    if not scorer.compute():
        raise FileError(
            f"nothing to score, as the predictions share no task with the {split} split's labels "
            f"({', '.join(sorted(dataset.info.labels))}). Give data that is labeled for what was predicted.",
            path=path,
        )
    return scorer
