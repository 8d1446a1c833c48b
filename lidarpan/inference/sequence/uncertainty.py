"""Ranks frames for correction by the number of errors that the model expects in its own result."""

import numpy as np

from lidarpan.structures import Boxes, Prediction

MIN_MISSED_BOX_SCORE = 0.1
"""Weaker candidates are ignored: their number depends on the head's `max_boxes`, not on the scene."""


def estimate_error_count(prediction: Prediction, low_score_boxes: Boxes | None = None) -> float:
    """Return the expected number of boxes to delete from `prediction` or to add from `low_score_boxes`.

    A score is taken as the probability that a box is an object. For a model without boxes, the result is the expected
    percentage of labeled points with a wrong class.
    """
    if (boxes := prediction.boxes) is not None and boxes.score is not None:
        missed_scores = (
            np.zeros(0) if low_score_boxes is None or low_score_boxes.score is None else low_score_boxes.score
        )
        detected_scores = boxes.score if boxes.coasting is None else boxes.score[~boxes.coasting]
        return float((1 - detected_scores).sum() + missed_scores[missed_scores >= MIN_MISSED_BOX_SCORE].sum())
    if prediction.confidence is None or prediction.semantic is None or not (prediction.semantic >= 0).any():
        return 0.0
    return float(100 * (1 - prediction.confidence[prediction.semantic >= 0]).mean())
