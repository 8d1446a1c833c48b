"""Inference from files to result files: the pipeline of `lidarpan infer`.

from lidarpan.inference.sequence import ReadOptions, predict_files

report = predict_files("drive/", "results", lidarpan.load(), read_options=ReadOptions(rate_hz=10))
report.result_paths, report.errors
"""

from lidarpan.inference.sequence.dataset import predict_dataset, write_submission
from lidarpan.inference.sequence.pipeline import predict_files
from lidarpan.inference.sequence.reading import ReadOptions
from lidarpan.inference.sequence.reporting import InferenceListener, InferenceReport, WrittenResult
from lidarpan.inference.sequence.writing import WriteOptions

__all__ = [
    "InferenceListener",
    "InferenceReport",
    "ReadOptions",
    "WriteOptions",
    "WrittenResult",
    "predict_dataset",
    "predict_files",
    "write_submission",
]
