import pytest

from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.training.settings import RunSettings


def load_settings(name, *overrides):
    return RunSettings.parse(load_config(name, overrides), name)


@pytest.mark.parametrize("name", ["lidarmultinet", "lidarmultinet-tiny.yaml", "configs/lidarmultinet.yaml", "starter"])
def test_builtin_configs_load_by_name_or_path(name):
    assert load_settings(name).model.backbone["type"] == "sparse_unet"


def test_extends_chain_merges_and_overrides_take_precedence(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: lidarmultinet\ntrain: {batch_size: 7, epochs: 3}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\nmodel: {heads: {map: null, detection: {width: 8}}}")
    settings = load_settings(tmp_path / "mine.yaml", "train.epochs=5", "train.learning_rate=1e-3")
    assert (settings.train.batch_size, settings.train.epochs, settings.train.learning_rate) == (7, 5, 0.001)
    assert settings.model.heads["detection"]["width"] == 8 and "map" not in settings.model.get_enabled_heads()


def test_changing_type_discards_inherited_settings():
    head = load_settings("lidarmultinet-tiny", "model.heads={semantic: null, map: {type: point_semantic}}").model.heads[
        "map"
    ]
    assert head == {"type": "point_semantic", "class_balance": 0}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_config_accepts_windows_encodings(tmp_path, encoding):
    (tmp_path / "é.yaml").write_bytes("\r\nextends: lidarmultinet\r\n\r\ntrain:\r\n  seed: 3  # é\r\n".encode(encoding))
    assert load_settings(tmp_path / "é.yaml") == load_settings("lidarmultinet", "train.seed=3")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=2", "train.batchsize: unknown key. Did you mean 'batch_size'"),
        ("Train.seed=2", "Train: unknown key. Did you mean 'train'"),
        ("model.heads.map.color=2", "model.heads.map.color: unknown key. The keys are: width"),
        ("model.backbone.widths=[8, 16]", "model.backbone: 'widths', 'blocks'"),
        ("model.backbone.type=center", "model.backbone.type: 'center' is not a built-in backbone"),
        ("model.neck.type=nowhere.Neck", "model.neck.type: cannot import 'nowhere.Neck'"),
        ("model.neck=null", "model.neck: the head 'detection' requires the BEV map"),
        ("model.tasks=[boxes]", "there is no head 'boxes'"),
        ("train.batch_size=many", "train.batch_size: .*integer.*'many'"),
        ("train.seed", "not an override"),
        ("train.seed=[1", "not valid YAML"),
    ],
)
def test_invalid_override_error_names_key(override, message):
    with pytest.raises(InputError, match=message):
        load_settings("lidarmultinet", override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected YAML"),
        ("extends: bad.yaml", "leads back"),
        ("a:\n\tb: 1", "line 2"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("extends: lidarmultinet\ntrain: {seed: 1}\ntrain: {epochs: 2}", "line 3.*'train' is given twice"),
    ],
)
def test_invalid_yaml_raises_input_error(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(tmp_path / "bad.yaml")
