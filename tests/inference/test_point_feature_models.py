"""A painted score from a dataset on disk through training, inference, evaluation and export."""

import numpy as np
import pytest
import torch

from lidarpan import InputError, load
from lidarpan.inference.ground import estimate_sensor_pose
from lidarpan.inference.predictor import Predictor
from lidarpan.io.scans import scan_from_array
from lidarpan.models.network import Network
from lidarpan.structures import Scan, Sensor
from lidarpan.structures.batch import Batch
from tests.support import builders
from tests.support import synthetic_datasets as synthetic


@pytest.mark.parametrize("encoder", ["point_mlp", "voxel_mean", "vfe"])
def test_encoder_output_depends_on_the_feature(encoder):
    spec = builders.build_settings(f"model.encoder={{type: {encoder}}}").build_model_spec(builders.get_dataset().info)
    network = Network(spec.model_copy(update={"sensor": Sensor(point_features=("score",))})).eval()
    batches = [Batch(torch.tensor([[5, 1, 0, 0.5, 0, score]]), torch.zeros(1).int(), 1) for score in (0, 1)]
    outputs = [network.encoder(batch.points, network.build_voxel_indices(batch)).features for batch in batches]
    assert not torch.allclose(*outputs)


def test_features_do_not_change_the_predictions_of_a_model_without_them():
    points = builders.get_dataset()[0].points
    scan = Scan(np.column_stack([points, points[:, :1]]), feature_names=("score",))
    predictor = Predictor(builders.build_calibrated_network(), "cpu")
    np.testing.assert_array_equal(predictor(scan).semantic, predictor(Scan(points)).semantic)
    assert estimate_sensor_pose(scan.points) == estimate_sensor_pose(points) is not None


def test_commands_read_the_features_that_the_model_names(lidarpan, tmp_path):
    root = synthetic.write_folder_dataset(tmp_path / "data", point_labels=True)
    for path in (root / "points").iterdir():
        points = scan_from_array(np.load(path)).points
        np.save(path, np.column_stack([points, points[:, 2] > -1]))
    grid = "data.grid={low: [-12.8, -12.8, -3], high: [25.6, 12.8, 1.8], voxel: [0.4, 0.4, 0.4]}"
    overrides = [grid, "data.point_features=[score]", "model.tasks=[detection, semantic]"]
    overrides.append("model.heads.detection={min_heat: 0, max_candidates: 20}")  # the export check needs boxes
    config = builders.SMALL_MODELS["multitask-pillars"]
    scan_path = root / "points" / "000000.npy"
    model = ["--model", "run/last.safetensors"]
    for arguments in (
        ["train", config, "--out", "run", "--steps", 1, "--data", root, *overrides],
        ["infer", scan_path, *model, "--no-picture"],
        ["evaluate", "--data", root, *model],
    ):
        exit_code, output, errors = lidarpan(*arguments)
        assert not exit_code, output + errors

    predictor = load(tmp_path / "run" / "last.safetensors", device="cpu")
    assert predictor.spec.sensor.point_features == ("score",)
    points = np.load(scan_path)
    expected = np.load(tmp_path / "results" / "000000.npz")["semantic"]
    for scan in (scan_path, points, torch.from_numpy(points)):
        np.testing.assert_array_equal(predictor(scan).semantic, expected)
    with pytest.raises(InputError, match="score"):
        predictor(points[:, :5])

    pytest.importorskip("onnxruntime")
    exit_code, output, errors = lidarpan("export", "run/last.safetensors", "--scan", scan_path)
    assert not exit_code, output + errors
