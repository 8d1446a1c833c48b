"""Scoring a dataset, by the default metrics and by its benchmark's own; and the benchmarks' submission files.

    from lidarpan.datasets.official import scorer_for

    scorer = scorer_for(dataset)
    for index in range(len(dataset)):
        sample = dataset[index]
        scorer.update(index, sample, predict(sample))
    scorer.compute()  # {"semantic/mIoU": 0.61, ...}

`submission_for` returns a writer whose `add` takes the same three arguments. Call `finish()` after the last frame.
"""

from lidarpan.datasets.official.plots import save_plots
from lidarpan.datasets.official.scoring import score_saved, scorer_for, submission_for
from lidarpan.datasets.official.submission import Submission
from lidarpan.metrics import Scorer

__all__ = ["Scorer", "Submission", "save_plots", "score_saved", "scorer_for", "submission_for"]
