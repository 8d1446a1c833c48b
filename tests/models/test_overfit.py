"""Overfitting tests: after training on a few simulated scans, every head scores high on those scans."""

from tests.support.overfitting import evaluate_network, overfit_model


def test_lidarmultinet_overfits_all_tasks():
    network, scans, history = overfit_model("lidarmultinet", "train.steps=330")
    scores = evaluate_network(network, scans)
    for name in ("detection/mAP", "semantic/mIoU", "panoptic/PQ", "panoptic/PQ_things", "bev/mIoU"):
        assert scores[name] > 0.8, name
    for term in ("refinement/class", "refinement/mask"):
        assert 0 < max(step[term] for step in history[-3:]) < 0.2, term
    del network.heads["semantic"]  # points now take the class of their 0.8 m cell
    assert evaluate_network(network, scans)["semantic/accuracy"] > 0.8


def test_instance_head_overfits_without_boxes():
    network, scans, _ = overfit_model("lidarmultinet", "model.tasks=[semantic, instance]", "model.neck=null")
    scores = evaluate_network(network, scans)
    assert scores["panoptic/PQ_things"] > 0.8
