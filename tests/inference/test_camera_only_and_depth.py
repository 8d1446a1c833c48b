"""Which points reach a model: none in a camera-only model, and no held-out point when depth is scored."""

import json
from dataclasses import replace

import numpy as np
import pytest

from lidarpan.inference.evaluation import predict_samples_for_scoring
from lidarpan.inference.predictor import Predictor
from lidarpan.metrics.depth import compute_held_out_mask
from lidarpan.models.serialization import save_model
from lidarpan.structures.batch import Batch
from tests.models.test_camera_family import build_network_and_samples
from tests.support import builders


class SampleList(list):
    """A dataset of the given samples, with the simulator's description."""

    @property
    def info(self):
        return builders.get_dataset().info


def build_calibrated_model(name):
    network, samples = build_network_and_samples(name)
    builders.calibrate_batch_norms(network, Batch.from_samples(samples))
    return network.eval(), replace(samples[1], sensor=network.spec.sensor)


def get_dense_results(prediction):
    boxes = prediction.boxes
    return boxes.geometry, boxes.score, prediction.bev, prediction.depth and prediction.depth.values


@pytest.mark.parametrize("name", ["lss", "matrixvt", "m2bev"])
def test_camera_only_prediction_does_not_depend_on_points(name):
    network, sample = build_calibrated_model(name)
    for head in network.heads.values():  # an untrained head has few candidates
        thresholds = {"min_heat", "min_score"} & type(head.settings).model_fields.keys()
        head.settings = head.settings.model_copy(update=dict.fromkeys(thresholds, 0))
    predictor = Predictor(network, "cpu")
    expected = predictor(sample, min_score=0)
    assert len(expected.boxes)
    moved_points = sample.points * [3, 3, -1, 1, 1] + [40, 0, 2, 0, 0]
    for other_sample in (sample.select_points(np.arange(0)), replace(sample, points=moved_points)):
        np.testing.assert_equal(get_dense_results(predictor(other_sample, min_score=0)), get_dense_results(expected))


def test_fused_model_scores_depth_without_held_out_points_and_other_tasks_with_them():
    network, sample = build_calibrated_model("bevfusion-tiny")
    predictor = Predictor(network, "cpu")
    moved_points = sample.points.copy()
    moved_points[compute_held_out_mask(sample.points), :3] /= 2
    dataset = SampleList([sample, replace(sample, points=moved_points)])
    scored = [prediction for *_, prediction in predict_samples_for_scoring(predictor, dataset, range(2))]
    ordinary = [predictor(sample, min_score=0) for sample in dataset]
    assert ordinary[0].depth.uses_scored_points and not scored[0].depth.uses_scored_points
    assert (ordinary[0].depth.values != ordinary[1].depth.values).any()
    np.testing.assert_array_equal(scored[0].depth.values, scored[1].depth.values)
    np.testing.assert_equal(get_dense_results(scored[0])[:3], get_dense_results(ordinary[0])[:3])


def test_tta_preserves_depth_maps_and_accepts_frame_without_images():
    network, sample = build_calibrated_model("bevfusion-tiny")
    predictor = Predictor(network, "cpu", tta=True)
    expected = Predictor(network, "cpu")(sample).depth
    actual = predictor(sample).depth
    assert actual.names == tuple(camera.name for camera in sample.cameras)
    np.testing.assert_allclose(actual.values, expected.values, atol=0.05)
    assert predictor(replace(sample, cameras=())).depth is None


@pytest.mark.parametrize(("name", "is_saved_depth_scored"), [("matrixvt", True), ("bevfusion-tiny", False)])
def test_evaluate_reports_depth_and_scores_saved_depth_only_if_camera_only(
    lidarpan, tmp_path, name, is_saved_depth_scored
):
    save_model(build_calibrated_model(name)[0], tmp_path / "model.safetensors")
    simulator = "data.simulator={beams: 16, columns: 256, val_frames: 1, camera_count: 2}"
    for command, *options in [
        ("evaluate", "--json", "model.json"),
        ("infer", "--out", "results"),
        ("evaluate", "--predictions", "results", "--json", "saved.json"),
    ]:
        status, _, errors = lidarpan(
            command, "--model", "model.safetensors", "--data", "simulated", *options, simulator
        )
        assert status == 0, errors
    model_scores, saved_scores = (
        {key: value for key, value in json.loads((tmp_path / file).read_text()).items() if key.startswith("depth/")}
        for file in ("model.json", "saved.json")
    )
    assert model_scores.keys() == {"depth/AbsRel", "depth/RMSE", "depth/SILog", "depth/delta1"}
    assert saved_scores == (model_scores if is_saved_depth_scored else {})
    with np.load(next((tmp_path / "results").glob("*.npz"))) as arrays:
        assert arrays["depth_map_names"].tolist() == ["camera_0", "camera_1"]
