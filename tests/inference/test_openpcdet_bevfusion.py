"""Compares a converted BEVFusion checkpoint with OpenPCDet's reference activations, boxes and losses."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image

from lidarpan.errors import InputError
from lidarpan.inference.openpcdet.config import parse_config
from lidarpan.inference.openpcdet.presets import PRESETS
from lidarpan.inference.openpcdet.spec import build_model_spec
from lidarpan.io.scans import scan_from_array
from lidarpan.models.serialization import load_model
from lidarpan.structures import Boxes, Sample
from lidarpan.structures.batch import Batch
from lidarpan.structures.camera import CameraImage, ResizeCrop
from tests.inference.test_openpcdet_parity import TOLERANCE, to_openpcdet_outputs, write_golden_checkpoint

# The frustum's float32 steps differ from OpenPCDet's, which moves about 20 of 1.8 million points to the next cell.
# These are the fixture's tolerances for that case. Maps that precede pooling have the usual `TOLERANCE`.
LATER_MAP_TOLERANCE = 0.25
BOX_TOLERANCE = 0.05
SCORE_TOLERANCE = 0.01


def read_golden_sample(directory, expected):
    calibration = np.load(directory / "cameras.npz")
    cameras = []
    for index, name in enumerate(calibration["names"]):
        crop_from_image = calibration["image_transform"][index][np.ix_([0, 1, 3], [0, 1, 3])].astype(np.float64)
        image = np.asarray(Image.open(directory / f"images/{name}.png").convert("RGB"))
        camera_from_lidar = np.linalg.inv(calibration["camera_to_lidar"][index].astype(np.float64))
        cameras.append(CameraImage(name, image, crop_from_image @ calibration["intrinsics"][index], camera_from_lidar))
    gt_boxes = expected["gt_boxes"].astype(np.float32)
    boxes = Boxes(gt_boxes[:, :7], expected["gt_labels"].astype(np.int64) - 1, velocity=gt_boxes[:, 7:])
    points = scan_from_array(np.load(directory / "points.npy")).points
    return Sample("scan", points, boxes=boxes, cameras=tuple(cameras))


def capture_activations(network, batch):
    """Return the features of `batch`, and the maps of `network` under the fixture's names."""
    transform = network.camera.view_transform
    modules = {
        "image_backbone": network.camera.backbone,
        "vtransform.depthnet": transform.predict,
        "fused": network.neck.fuser,
    }
    maps = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, inputs, output, name=name: maps.update({name: output}))
    transform.downsample.register_forward_pre_hook(lambda _, inputs: maps.update(pooled=inputs[0]))
    features = network.extract_features(batch)
    maps |= {f"image_backbone.{index}": stage for index, stage in enumerate(maps.pop("image_backbone"))}
    maps |= {"bev": features.stages[-1].dense()[0].permute(3, 2, 0, 1), "image_neck": features.camera.image}
    maps |= {"depth_image": transform.render_lidar_depth(batch), "camera_bev": features.camera.bev}
    return features, maps | {"neck": features.bev}


@pytest.mark.slow
@torch.no_grad()
def test_converted_checkpoint_matches_openpcdet(shared, lidarpan, tmp_path):
    directory = shared / "golden/openpcdet/bevfusion"
    checkpoint = write_golden_checkpoint(directory.parent, "bevfusion", tmp_path)
    exit_code, _, stderr = lidarpan("convert", checkpoint, "--preset", "bevfusion", "--out", "model.safetensors")
    assert exit_code == 0, stderr
    network = load_model(tmp_path / "model.safetensors").eval()
    expected = np.load(directory / "expected.npz")
    features, activations = capture_activations(network, Batch.from_samples([read_golden_sample(directory, expected)]))
    head = network.heads["detection"]
    outputs = head(features)

    queries = list(zip(outputs.cell_indices[0].tolist(), outputs.label[0].tolist(), strict=True))
    expected_cells = expected["query_xy"].astype(np.int64) @ [1, head.bev_grid.shape[0]]
    order = [queries.index(query) for query in zip(expected_cells, expected["query_class"], strict=True)]
    for name, values in to_openpcdet_outputs(head, outputs).items():
        activations[f"dense_head.{name}"] = values if name == "heatmap_head" else values[:, order]
    assert {f"{name}/value" for name in activations} == {key for key in expected if key.endswith("/value")}
    for name, values in activations.items():
        assert values.numel() == expected[f"{name}/shape"].prod(), name
        errors = abs(values.flatten().numpy()[expected[f"{name}/index"]] - expected[f"{name}/value"])
        print(f"{name}: maximum error {errors.max():.1e}, {np.mean(errors < TOLERANCE):.1%} within {TOLERANCE}")
        if name == "depth_image":  # where points share a pixel, OpenPCDet keeps the last, and lidarpan the nearest
            assert (errors > TOLERANCE).sum() <= 25
            assert abs(int(values.count_nonzero()) - expected["num_depth_pixels"]) <= 3
        elif name == "bev" or name.startswith("image_"):
            assert errors.max() < TOLERANCE, name
        elif name.startswith("dense_head.prediction_head"):
            assert errors.max() < BOX_TOLERANCE, name
        else:
            assert errors.max() < LATER_MAP_TOLERANCE and np.mean(errors < TOLERANCE) >= 0.8, name

    boxes = head.decode(outputs, features)["boxes"]
    box_values = torch.cat([boxes.geometry, boxes.velocity], 2)[boxes.valid].numpy()
    nearest_indices = abs(box_values[:, None, :6] - expected["boxes"][:, :6]).sum(2).argmin(1)
    assert sorted(nearest_indices) == list(range(len(expected["boxes"])))
    differences = box_values - expected["boxes"][nearest_indices]
    differences[:, 6] = (differences[:, 6] + np.pi) % (2 * np.pi) - np.pi
    score_errors = abs(boxes.score[boxes.valid].numpy() - expected["scores"][nearest_indices])
    print(f"boxes: maximum error {abs(differences).max():.1e}; scores: {score_errors.max():.1e}")
    assert abs(differences).max() < BOX_TOLERANCE and score_errors.max() < SCORE_TOLERANCE
    assert boxes.label[boxes.valid].tolist() == list(expected["labels"][nearest_indices] - 1)
    losses = {term: float(value) for term, value in head.loss(outputs, features).items()}
    names = {"class": "cls", "box": "box", "heat": "heatmap"}
    assert losses == pytest.approx({term: float(expected[f"loss/{name}"]) for term, name in names.items()}, rel=1e-3)


def test_preset_resizes_and_crops_images_as_openpcdet():
    settings = build_model_spec(parse_config(PRESETS["bevfusion"], "preset"), "preset", {}).cameras
    matrix = ResizeCrop.from_settings((900, 1600), settings).compute_matrix((900, 1600))
    np.testing.assert_allclose(matrix, [[0.48, 0, -32], [0, 0.48, -176], [0, 0, 1]])


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("VTRANSFORM", {"XBOUND": [-54, 54, 0.6]}, "XBOUND"),
        ("VTRANSFORM", {"ZBOUND": [-10, 10, 10]}, "several layers"),
        ("VTRANSFORM", {"FEATURE_SIZE": [16, 44]}, "FEATURE_SIZE"),
        ("IMAGE_BACKBONE", {"OUT_INDICES": [1, 3]}, "OUT_INDICES"),
        ("IMAGE_BACKBONE", {"USE_ABS_POS_EMBED": True}, "USE_ABS_POS_EMBED"),
        ("FUSER", {"NAME": "AddFuser"}, "MODEL.FUSER: AddFuser"),
        ("FUSER", None, "without all of"),
    ],
)
def test_unsupported_camera_options_are_rejected_by_name(section, changes, message):
    values = deepcopy(PRESETS["bevfusion"])
    values["MODEL"][section] = changes and values["MODEL"][section] | changes
    with pytest.raises(InputError, match=message):
        build_model_spec(parse_config(values, "config"), "config", {})
