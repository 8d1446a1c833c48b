"""SemanticKITTI's semantic and panoptic benchmarks, which take the same files."""

from pathlib import Path

import numpy as np

from lidarpan.datasets.base import Dataset
from lidarpan.datasets.official.benchmark import (
    Benchmark,
    DelegatingMetric,
    ProgressWrapper,
    build_label_map,
    build_point_label_map,
    find_directory_with_files,
    require_files,
)
from lidarpan.datasets.official.submission import Submission, renumber_instances, select_keyframe_labels
from lidarpan.datasets.point_labels import map_class_ids, read_binary_labels
from lidarpan.datasets.semantickitti import NATIVE_CLASS_BY_ID, SUBMISSION_IDS, TAXONOMY, SemanticKittiReader
from lidarpan.structures import Prediction, Sample

_FALLBACK_CLASS = "road"


def _get_prediction_file_name(reader: SemanticKittiReader, index: int) -> str:
    return "{}/predictions/{:06}.label".format(*reader.frame(index))


class _SemanticKittiSubmission(Submission):
    def __init__(self, reader: SemanticKittiReader, directory: Path, label_map: np.ndarray) -> None:
        super().__init__(reader, directory)
        self.reader = reader
        self._label_map = label_map
        self._raw_ids = np.array([SUBMISSION_IDS[name] for name in (*TAXONOMY.classes, _FALLBACK_CLASS)])

    def _write_frame(self, index: int, sample: Sample, prediction: Prediction) -> None:
        if prediction.semantic is None:
            raise self._build_missing_output_error("point classes")
        point_count = self.reader.setup.count_points(self.reader.get_frame_files(index)[0])
        classes = self._label_map[select_keyframe_labels(prediction.semantic, point_count, sample)]
        labels = self._raw_ids[classes]
        if prediction.instance is not None:
            labels |= renumber_instances(classes, prediction.instance[:point_count], len(TAXONOMY.things), 0xFFFF) << 16
        labels.astype("<u4").tofile(self._prepare_path(f"sequences/{_get_prediction_file_name(self.reader, index)}"))


class SemanticKittiBenchmark(Benchmark):
    min_points = 50
    fallback_class = _FALLBACK_CLASS
    format_hint = ", or with sequences/NN/predictions/*.label"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        assert isinstance(dataset.reader, SemanticKittiReader)
        self.reader = dataset.reader
        self.has_native_classes &= self.reader.info.taxonomy == TAXONOMY  # a source may name its own ids
        if self.has_native_classes:
            self.official_metrics = [
                DelegatingMetric(lambda: self.semantic.compute_metrics("semantickitti", absent_score=0.0)),
                DelegatingMetric(lambda: self.panoptic.compute_metrics("semantickitti", count_absent=True)),
            ]

    def create_submission(self, directory: Path) -> Submission:
        if (label_map := build_point_label_map(self.taxonomy.classes, TAXONOMY.classes)) is None:
            raise self.build_class_mismatch_error(TAXONOMY.classes)
        return _SemanticKittiSubmission(self.reader, directory, label_map)

    def score_submission(self, path: Path, progress: ProgressWrapper) -> bool:
        names = [_get_prediction_file_name(self.reader, index) for index in range(len(self.reader))]
        directory = find_directory_with_files([path / "sequences", path], names)
        if directory is None:
            return False
        if not self.has_native_classes:
            raise self.build_class_mismatch_error(TAXONOMY.classes)
        require_files(directory, names)
        label_map = build_label_map(self.reader.native_classes.values(), self.taxonomy.classes)
        for index in progress(range(len(names))):
            sample = self.dataset[index]
            file = directory / names[index]
            scan_path = self.reader.get_frame_files(index)[0]
            raw_labels = read_binary_labels(file, "<u4", scan_path, self.reader.setup.count_points(scan_path))
            native_labels = map_class_ids(
                raw_labels & 0xFFFF, NATIVE_CLASS_BY_ID, file, "A submission holds raw ids, such as 10 or 40."
            )
            self.semantic.update(index, sample, Prediction(self.taxonomy, semantic=label_map[native_labels]))
            self.panoptic.add_frame(index, sample, label_map[native_labels], raw_labels)
        return True
