"""Runs nuscenes-devkit's evaluators in their own environment: `nuscenes_official.py TASK DATA SUBMISSION`.

The last line printed is a JSON object of metrics, under the names that lidarpan gives them.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from nuscenes import NuScenes
from nuscenes.eval.detection.config import config_factory
from nuscenes.eval.detection.evaluate import DetectionEval
from nuscenes.eval.lidarseg import utils as lidarseg_utils
from nuscenes.eval.lidarseg.evaluate import LidarSegEval
from nuscenes.eval.lidarseg.validate_submission import validate_submission
from nuscenes.eval.panoptic import utils as panoptic_utils
from nuscenes.eval.panoptic.evaluate import NuScenesPanopticEval
from nuscenes.eval.panoptic.panoptic_seg_evaluator import PanopticEval

ERRORS = {"trans_err": "ATE", "scale_err": "ASE", "orient_err": "AOE", "vel_err": "AVE", "attr_err": "AAE"}
SEMANTICKITTI = {
    "car": [10, 252],
    "bicycle": [11],
    "motorcycle": [15],
    "truck": [18, 258],
    "other-vehicle": [20, 13, 16, 256, 257, 259],
    "person": [30, 254],
    "bicyclist": [31, 253],
    "motorcyclist": [32, 255],
    "road": [40, 60],
    "parking": [44],
    "sidewalk": [48],
    "other-ground": [49],
    "building": [50],
    "fence": [51],
    "vegetation": [70],
    "trunk": [71],
    "terrain": [72],
    "pole": [80],
    "traffic-sign": [81],
}


def open_tables(root):
    """The tables, with a val split of just the scenes that they hold."""
    tables = NuScenes(next(root.glob("*/sample.json")).parent.name, str(root), verbose=False)
    tables.version = "v1.0-trainval"
    splits = {"val": [scene["name"] for scene in tables.scene]}
    lidarseg_utils.create_splits_scenes = panoptic_utils.create_splits_scenes = lambda verbose: splits
    return tables


def evaluate_detection(root, submission):
    tables = open_tables(root)
    start = time.process_time()
    with tempfile.TemporaryDirectory() as output_directory:
        config = config_factory("detection_cvpr_2019")
        summary = (
            DetectionEval(tables, config, str(submission), "val", output_directory, False).evaluate()[0].serialize()
        )
    metrics = {"seconds": time.process_time() - start, "NDS": summary["nd_score"], "mAP": summary["mean_ap"]}
    metrics |= {f"m{ERRORS[error]}": value for error, value in summary["tp_errors"].items()}
    for name, errors in summary["label_tp_errors"].items():
        metrics[f"{name}/AP"] = summary["mean_dist_aps"][name]
        metrics |= {f"{name}/AP_{threshold:g}m": ap for threshold, ap in summary["label_aps"][name].items()}
        metrics |= {f"{name}/{ERRORS[error]}": value for error, value in errors.items()}
    return metrics


def evaluate_point_labels(root, submission):
    tables = open_tables(root)
    validate_submission(tables, str(submission / "lidarseg"), "val")
    lidarseg = LidarSegEval(tables, str(submission / "lidarseg"), "val").evaluate()
    metrics = {"mIoU": lidarseg["miou"]} | {f"{name}/IoU": iou for name, iou in lidarseg["iou_per_class"].items()}
    with tempfile.TemporaryDirectory() as output_directory:
        evaluator = NuScenesPanopticEval(
            tables, str(submission / "panoptic"), "val", "segmentation", 15, output_directory
        )
        panoptic = evaluator.evaluate_segmentation()
    metrics |= {key: panoptic["all"][key] for key in ("PQ", "SQ", "RQ", "PQ_dagger")}
    for name in set(panoptic) - {"all", "ignore"}:
        metrics |= {f"{name}/{key}": panoptic[name][key] for key in ("PQ", "SQ", "RQ")}
    return metrics


def evaluate_semantickitti(root, submission):
    """Run the devkit's panoptic evaluator, which is SemanticKITTI's, with that benchmark's classes and `min_points`."""
    classes = np.zeros(2**16, np.int64)
    for label, ids in enumerate(SEMANTICKITTI.values(), start=1):
        classes[ids] = label
    evaluator = PanopticEval(20, ignore=[0], min_points=50)
    seconds = 0.0
    for path in sorted(next(root.rglob("08")).glob("labels/*.label")):
        gt_labels = np.fromfile(path, np.uint32)
        predicted_labels = np.fromfile(submission / "sequences/08/predictions" / path.name, np.uint32)
        start = time.process_time()
        evaluator.addBatch(classes[predicted_labels & 0xFFFF], predicted_labels, classes[gt_labels & 0xFFFF], gt_labels)
        seconds += time.process_time() - start
    (*means, pq, sq, rq) = evaluator.getPQ()
    (miou, iou) = evaluator.getSemIoU()
    metrics = dict(zip(["PQ", "SQ", "RQ"], means, strict=True)) | {"mIoU": miou, "seconds": seconds}
    metrics |= {"PQ_things": pq[1:9].mean(), "PQ_stuff": pq[9:].mean(), "PQ_dagger": np.mean([*pq[1:9], *iou[9:]])}
    for class_index, name in enumerate(SEMANTICKITTI, start=1):
        metrics |= {
            f"{name}/PQ": pq[class_index],
            f"{name}/SQ": sq[class_index],
            f"{name}/RQ": rq[class_index],
            f"{name}/IoU": iou[class_index],
        }
    return metrics


if __name__ == "__main__":
    task = {"detection": evaluate_detection, "points": evaluate_point_labels, "semantickitti": evaluate_semantickitti}[
        sys.argv[1]
    ]
    results = task(Path(sys.argv[2]), Path(sys.argv[3]))
    print(json.dumps({name: float(value) for name, value in results.items() if not np.isnan(value)}))
