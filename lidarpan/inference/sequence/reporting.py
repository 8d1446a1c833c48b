"""What the pipeline reports to its caller, during a run and after it."""

from dataclasses import dataclass, field
from pathlib import Path

from lidarpan.errors import InputError
from lidarpan.structures import Prediction, Scan


@dataclass(frozen=True)
class WrittenResult:
    """One frame whose files are complete."""

    description: str
    """The scan file, bag message or dataset frame, for display."""
    scan: Scan
    prediction: Prediction
    paths: list[Path]
    """NAME.json, NAME.npz, the labeled clouds, and NAME.png if it was drawn."""
    expected_errors: float = 0.0
    """See `estimate_error_count`."""


@dataclass
class InferenceReport:
    """The outcome of a run."""

    result_paths: list[Path] = field(default_factory=list)
    """The NAME.json of each result, in order."""
    errors: list[InputError] = field(default_factory=list)
    """One for each input or frame that was skipped."""
    expected_errors: dict[Path, float] = field(default_factory=dict)
    """`estimate_error_count` for each of `result_paths`. The frames with the most are most worth correcting."""
    recording_paths: list[Path] = field(default_factory=list)
    """The NAME.labelled.mcap of each sequence, if that format was selected."""


class InferenceListener:
    """Receives the events of a run, in the calling thread. Subclasses override the methods that they need."""

    def on_inputs_listed(self, scan_count: int) -> None:
        """`scan_count` scan files will be predicted, not counting the frames of bags."""

    def on_sequence_start(self, description: str, result_count: int, is_bag: bool) -> None:
        """The directory, dataset or bag (if `is_bag`) `description` starts, with `result_count` frames to predict."""

    def on_result(self, result: WrittenResult) -> None:
        """The files of `result` were written."""

    def on_error(self, error: InputError) -> None:
        """An input or frame was skipped because of `error`."""

    def on_sequence_end(self) -> None:
        """The current sequence is complete."""
