"""Prediction of one frame. Boxes below the default threshold are separated, not discarded, because AP needs them."""

from dataclasses import replace

import numpy as np

from lidarpan.errors import InputError
from lidarpan.inference.predictor import PredictOptions, Predictor
from lidarpan.inference.sequence.reading import Frame
from lidarpan.inference.stream import Stream
from lidarpan.inference.tracking import Tracker
from lidarpan.structures import Boxes, Prediction, Scan


def split_low_score_boxes(prediction: Prediction, min_score: float) -> tuple[Prediction, Boxes | None]:
    """Return the untracked `prediction` without its boxes below `min_score`, and those boxes.

    Instances are renumbered as by the predictor: those of the remaining boxes first, and all others without gaps.
    """
    boxes = prediction.boxes
    if boxes is None or boxes.score is None:
        return prediction, None
    keep_mask = boxes.score >= np.float32(min_score)
    instance = prediction.instance
    if instance is not None and not keep_mask.all():
        is_used = np.bincount(instance, minlength=len(boxes) + 1) > 0
        is_kept = np.pad(np.append(True, keep_mask), (0, len(is_used) - len(boxes) - 1))
        new_ids = np.where(is_kept, is_kept.cumsum() - 1, (is_used & ~is_kept).cumsum() + keep_mask.sum())
        instance = new_ids.astype(np.int32)[instance]
    return replace(prediction, boxes=boxes[keep_mask], instance=instance), boxes[~keep_mask]


class ThresholdTracker(Tracker):
    """Tracks the boxes that reach `min_score`, and holds the others of the last scan in `low_score_boxes`."""

    def __init__(self, min_score: float) -> None:
        super().__init__()
        self._min_score = min_score
        self.low_score_boxes: Boxes | None = None

    def __call__(self, prediction: Prediction, scan: Scan, time: float, pose: np.ndarray | None = None) -> Prediction:
        prediction, self.low_score_boxes = split_low_score_boxes(prediction, self._min_score)
        return super().__call__(prediction, scan, time, pose)


class FramePredictor:
    """Runs `predictor` on the frames of one sequence, with `options`, and as a `Stream` if `is_tracking`.

    Boxes below their `min_score` are discarded. If it is None, those below the model's threshold are returned apart.
    """

    def __init__(self, predictor: Predictor, options: PredictOptions, is_tracking: bool) -> None:
        min_score = options.get("min_score")
        if min_score is not None and not 0 <= min_score <= 1:
            raise InputError(f"`min_score` must be from 0 to 1, not {min_score}.")
        self._predictor = predictor
        self._options: PredictOptions = {**options, "min_score": min_score or 0.0}
        self._split_score = predictor.spec.model.fusion.min_score if min_score is None else 0.0
        self._tracker = ThresholdTracker(self._split_score)
        self._stream = Stream(predictor, **self._options) if is_tracking else None
        if self._stream is not None:
            self._stream.tracker = self._tracker

    def predict_frame(self, frame: Frame) -> tuple[Prediction, Boxes | None]:
        """Return the prediction for `frame`, and its low-score boxes."""
        if self._stream is not None:
            return self._stream(frame.scan, frame.time, frame.pose), self._tracker.low_score_boxes
        prediction = self._predictor(frame.scan, **self._options)
        return split_low_score_boxes(prediction, self._split_score)

    def skip_frame(self, frame: Frame) -> None:
        """Store `frame` as a sweep of later frames, without predicting it."""
        assert self._stream is not None
        self._stream.skip(frame.scan, frame.time, frame.pose)
