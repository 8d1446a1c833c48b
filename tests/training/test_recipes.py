"""The shipped configs against the published recipes, and the precedence of recipes, overrides and stored runs."""

import pytest
import torch
import yaml

from lidarpan.config import load_config
from lidarpan.datasets.base import DatasetInfo
from lidarpan.datasets.kitti import boxes as kitti
from lidarpan.datasets.nuscenes import metadata as nuscenes
from lidarpan.datasets.waymo import metadata as waymo
from lidarpan.errors import InputError
from lidarpan.models.network import Network
from lidarpan.structures import Grid, Sensor, Taxonomy
from lidarpan.training.finetuning import parse_run_settings
from lidarpan.training.loop import TrainingRun
from lidarpan.training.optimizer import Optimizer
from lidarpan.training.run_directory import RunDirectory
from lidarpan.training.settings import RunSettings, TrainSettings
from tests.support import builders
from tests.support import synthetic_datasets as synthetic

DETECTORS = ["second", "pointpillars", "voxelnet", "centerpoint-voxel", "centerpoint-pillar", "transfusion"]
FULL_SIZE_CONFIGS = [
    *DETECTORS,
    *("sphereformer-detection", "lidarmtl", "lidarmultinet", "lidarformer", "aopnet", "multitask-pillars"),
    *("minkunet", "sphereformer"),
]
TAXONOMIES = {
    "kitti": kitti.TAXONOMY,
    "nuscenes": Taxonomy(things=nuscenes.THINGS, stuff=nuscenes.STUFF),
    "waymo": waymo.TAXONOMY,
}


def load_values(name, layout, *overrides):
    return load_config(name, [f"data.sources=[{{type: {layout}, path: unused}}]", *overrides])


def load_settings(name, layout, *overrides):
    return RunSettings.parse(load_values(name, layout, *overrides), name)


@pytest.mark.parametrize(
    ("name", "layout", "global_batch_size", "epochs", "learning_rate", "voxel", "pasted_count"),
    [
        ("second", "kitti", 32, 80, 0.003, (0.05, 0.05, 0.1), 50),
        ("second", "nuscenes", 32, 20, 0.003, (0.1, 0.1, 0.2), 40),
        ("second", "waymo", 32, 30, 0.003, None, 35),
        ("pointpillars", "kitti", 32, 80, 0.003, (0.16, 0.16, 4), 45),
        ("pointpillars", "nuscenes", 32, 20, 0.001, (0.2, 0.2, 8), 40),
        ("pointpillars", "waymo", 16, 30, 0.003, (0.32, 0.32, 6), 35),
        ("centerpoint-voxel", "nuscenes", 32, 20, 0.001, None, 40),
        ("centerpoint-voxel", "waymo", 32, 30, 0.003, None, 35),
        ("centerpoint-pillar", "waymo", 16, 30, 0.003, (0.32, 0.32, 6), 35),
        ("transfusion", "nuscenes", 32, 20, 0.001, None, 40),
        ("lidarmtl", "kitti", 32, 80, 0.01, (0.1, 0.1, 0.1), 35),
        ("lidarmultinet", "nuscenes", 16, 20, 0.003, None, 40),
        ("lidarformer", "waymo", 16, 20, 0.003, None, 35),
        ("minkunet", "semantickitti", 16, 15, 0.24, (0.05, 0.05, 0.05), 0),
        ("sphereformer", "nuscenes", 16, 50, 0.006, (0.1, 0.1, 0.1), 0),
        ("sphereformer", "semantickitti", 8, 50, 0.006, (0.05, 0.05, 0.05), 0),
    ],
)
def test_config_has_published_values(name, layout, global_batch_size, epochs, learning_rate, voxel, pasted_count):
    settings = load_settings(name, layout)
    train = settings.train
    assert (train.global_batch_size, train.epochs, train.learning_rate) == (global_batch_size, epochs, learning_rate)
    assert settings.data.grid.voxel == voxel
    assert sum(settings.augment.paste.counts.values()) == pasted_count
    assert settings.augment.drop_sweeps == 0
    assert (
        settings.augment.extend_epoch == (settings.augment.balance == 1) == (layout == "nuscenes" and pasted_count > 0)
    )


@pytest.mark.parametrize("layout", TAXONOMIES)
@pytest.mark.parametrize("name", FULL_SIZE_CONFIGS)
def test_recipe_gives_a_valid_model_for_the_dataset(name, layout):
    settings = load_settings(name, layout)
    assert settings.train.global_batch_size >= 8
    assert settings.augment.paste.counts.keys() <= set(TAXONOMIES[layout].box_classes)
    default_grid = {"low": (-54, -54, -5), "high": (54, 54, 3), "voxel": (0.1, 0.1, 0.2)}
    grid = Grid(**default_grid | settings.data.grid.model_dump(exclude_none=True))
    sensor = Sensor(point_features=settings.data.point_features or ())
    info = DatasetInfo(layout, TAXONOMIES[layout], grid, sensor, frozenset({"boxes", "semantic", "instance"}))
    with torch.device("meta"):
        assert settings.build_model_spec(info).sensor.point_channels == 5 + (settings.data.point_features is not None)


def test_simulated_streets_and_tiny_config_have_no_recipe():
    for settings in (RunSettings.parse(load_config("lidarmultinet"), ""), load_settings("lidarmultinet-tiny", "waymo")):
        assert (settings.train.global_batch_size, settings.train.accumulate) == (None, 1)
        assert settings.augment.paste.counts == {}


def test_overrides_and_extending_files_take_precedence(tmp_path):
    (tmp_path / "custom.yaml").write_text("extends: second\ntrain: {epochs: 3}\n")
    overrides = ["augment.paste.count=0", "data.grid.voxel=[0.2, 0.2, 0.2]", "model.heads.detection={type: center}"]
    settings = load_settings(tmp_path / "custom.yaml", "nuscenes", *overrides)
    assert (settings.train.epochs, settings.augment.paste.counts, settings.data.grid.low) == (3, {}, None)
    assert settings.model.heads["detection"]["nms_iou"] == 0.1
    assert settings.augment.balance == 1


@pytest.mark.parametrize(("override", "expected"), [("train.batch_size=4", (4, 1)), ("train.accumulate=3", (2, 3))])
def test_explicit_batch_settings_replace_the_global_batch_size(override, expected):
    train = load_settings("lidarmultinet", "nuscenes", override).train.resolve_batch_size(100_000, 2)
    assert (train.batch_size, train.accumulate) == expected


def test_quotas_of_removed_classes_are_dropped():
    classes = "data.classes={things: [car, van]}"
    assert load_settings("second", "kitti", classes).augment.paste.counts == {"car": 20}


def test_unknown_dataset_in_recipes_raises():
    with pytest.raises(InputError, match=r"recipes\.nuscnes.*nuscenes"):
        load_settings("second", "kitti", "recipes.nuscnes.train.epochs=1")


@pytest.mark.parametrize(
    ("epoch_length", "world_size", "expected"),
    [
        *[(123_580, 1, (4, 8)), (123_580, 2, (4, 4)), (123_580, 8, (4, 1)), (123_580, 16, (2, 1))],
        *[(123_580, 3, (2, 5)), (123_580, 64, (1, 1)), (3712, 1, (4, 8)), (1000, 1, (4, 2)), (10, 1, (4, 1))],
    ],
)
def test_global_batch_size_is_divided_among_processes(epoch_length, world_size, expected):
    train = TrainSettings(batch_size=4, global_batch_size=32, min_steps_per_epoch=100)
    train = train.resolve_batch_size(epoch_length, world_size)
    assert (train.batch_size, train.accumulate) == expected
    assert train.global_batch_size == expected[0] * expected[1] * world_size


def test_run_started_without_recipes_resumes_with_its_own_settings(tmp_path):
    stored = load_settings("pointpillars", "waymo", "recipes=null").model_dump(mode="json")
    del stored["augment"]["sampler_version"], stored["augment"]["paste"]["fill_quota"]
    del stored["data"]["point_features"], stored["train"]["global_batch_size"], stored["train"]["min_steps_per_epoch"]
    stored["augment"]["paste"] |= {"database_frames": 2000, "database_objects": 2000}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored, sort_keys=False))
    run_directory = RunDirectory(tmp_path)
    requested = parse_run_settings(load_values("pointpillars", "waymo"), "", tmp_path)
    resumed = run_directory.validate_settings(requested, resume=True)
    assert resumed.model_dump() == run_directory.read_settings().model_dump()
    assert (resumed.train.batch_size, resumed.train.global_batch_size, resumed.train.epochs) == (4, None, 80)
    assert (resumed.augment.sampler_version, resumed.augment.paste.fill_quota) == (1, False)


def test_run_counts_steps_from_the_global_batch_size(tmp_path):
    synthetic.write_kitti(tmp_path / "kitti")
    overrides = [f"data.sources={tmp_path / 'kitti'}", "train.global_batch_size=8", "train.epochs=16"]
    run = TrainingRun(RunSettings.parse(load_config("pointpillars", overrides), ""), tmp_path / "run")
    assert (run.settings.train.batch_size, run.settings.train.accumulate) == (4, 2)
    assert run.total_steps == 2 * run.samples.epoch_length


def test_sphereformer_recipe_scales_the_learning_rate_of_existing_modules():
    settings = load_settings("sphereformer", "nuscenes")
    with torch.device("meta"):
        network = Network(settings.build_model_spec(builders.get_dataset().info))
    assert settings.train.learning_rate_scales == {"backbone.attention": 0.1}
    assert list(network.get_submodule("backbone.attention").parameters())


def test_sgd_matches_torch_with_scaled_learning_rates_and_skips_non_finite_steps():
    actual, expected = (torch.nn.ModuleDict({name: torch.nn.Linear(2, 2, bias=False) for name in "ab"}) for _ in "12")
    expected.load_state_dict(actual.state_dict())
    settings = TrainSettings(
        optimizer="sgd", schedule="polynomial", warmup=0, learning_rate=0.2, learning_rate_scales={"b": 0.1}
    )
    optimizer = Optimizer(actual, settings, 4)
    groups = [{"params": expected.a.parameters(), "lr": 0.2}, {"params": expected.b.parameters(), "lr": 0.02}]
    reference = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(reference, 4, power=0.9)
    for step in range(3):
        for parameter in (*actual.parameters(), *expected.parameters()):
            parameter.grad = parameter.detach().sin()
        optimizer.step(step, torch.tensor(False))
        optimizer.step(step, torch.tensor(True))
        reference.step()
        scheduler.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
