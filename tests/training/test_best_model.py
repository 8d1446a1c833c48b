import pytest
from safetensors.torch import load_file

from lidarpan.errors import InputError
from lidarpan.training import loop
from lidarpan.training.best_model import is_lower_better
from tests.support.training import assert_identical, build_settings, create_run, load_last_weights

NAN = float("nan")


@pytest.mark.parametrize(
    ("name", "values", "best_step"),
    [("depth/AbsRel", [NAN, 2, 3, NAN], 2), ("nuscenes/NDS", [0.1, 0.2, 0.4, 0.3], 3), ("depth/RMSE", [NAN] * 4, 4)],
)
def test_best_model_has_best_value_of_named_score_across_resume(name, values, best_step, tmp_path, monkeypatch):
    weights_by_step = {}

    def validate_network(network, *_, include_undefined=False, **options):
        step = run.train_state.step
        weights_by_step[step] = {key: tensor.clone().contiguous() for key, tensor in network.state_dict().items()}
        is_reported = include_undefined or values[step - 1] is not NAN
        return {"semantic/mIoU": -step} | ({name: values[step - 1]} if is_reported else {})

    monkeypatch.setattr(loop, "validate_network", validate_network)
    monkeypatch.setattr(loop, "LOG_INTERVAL", 1)
    for stop_step in (3, 5):
        run = create_run(tmp_path, f"train={{steps: 4, validations: 4, best_metric: {name}}}", resume=True)
        run.train(lambda step, _, stop_step=stop_step: step < stop_step)
    assert run.is_finished
    assert_identical(load_file(tmp_path / "best.safetensors"), weights_by_step[best_step])


def test_error_metrics_are_minimized():
    errors = ["depth/SILog", "nuscenes/mATE", "nuscenes/car/AOE", "contrast/loss", "detection/heading_error"]
    scores = ["depth/delta1", "nuscenes/mAP", "kitti/car/3d/moderate", "contrast/accuracy", "loss/IoU"]
    assert list(filter(is_lower_better, errors + scores)) == errors


def test_unknown_score_is_rejected_before_training_and_undefined_one_is_not(tmp_path):
    with pytest.raises(InputError, match=r"train\.best_metric.*'semantic/miou'.*semantic/mIoU"):
        create_run(tmp_path / "run", "train.best_metric=semantic/miou").train()
    assert not (tmp_path / "run").exists()
    run = create_run(tmp_path / "run", "train={steps: 1, best_metric: detection/two_wheeler/heading_error}")
    run.train()
    assert run.is_finished and run.train_state.best is None and run.run_directory.best_model_path.exists()


def test_without_validation_best_model_is_last(tmp_path):
    run = create_run(tmp_path, "train={steps: 2, validations: 0}", "data.sources={type: simulated, train_only: true}")
    run.train()
    assert run.is_finished and '"val"' not in run.run_directory.metrics_path.read_text()
    assert_identical(load_file(tmp_path / "best.safetensors"), load_last_weights(tmp_path))
    with pytest.raises(InputError, match=r"train\.best_metric.*validations is 0"):
        build_settings("train={validations: 0, best_metric: bev/mIoU}")
