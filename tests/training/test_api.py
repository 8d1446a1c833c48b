import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lidarpan


@pytest.fixture(scope="module")
def settings():
    simulator = "data.simulator={beams: 16, columns: 128, train_frames: 4, val_frames: 2}"
    return lidarpan.load_settings(
        "lidarmultinet-tiny", simulator, "data.grid={low: [-16, -16, -3.2], high: [16, 16, 4]}"
    )


def test_training_samples_differ_between_epochs_and_follow_torch_seed(settings):
    dataset = lidarpan.build_dataset(settings)
    torch.manual_seed(0)
    first_epoch, second_epoch = (list(dataset) for _ in range(2))
    torch.manual_seed(0)
    np.testing.assert_array_equal(dataset[0].points, first_epoch[0].points)
    assert len(first_epoch) == 4
    assert not np.array_equal(first_epoch[0].points, second_epoch[0].points)


def test_validation_samples_are_not_augmented(settings):
    dataset = lidarpan.build_dataset(settings, "val")
    np.testing.assert_array_equal(dataset[0].points, dataset[0].points)


def test_loaded_model_gives_same_features_and_predictions_for_loader_batch(settings, tmp_path):
    batch = next(iter(DataLoader(lidarpan.build_dataset(settings), 2, collate_fn=lidarpan.collate_samples)))
    model = lidarpan.build_model(settings).eval()
    lidarpan.save_model(model, str(tmp_path / "model.safetensors"))
    loaded = lidarpan.load_model(str(tmp_path / "model.safetensors")).eval()
    with torch.no_grad():
        assert torch.equal(loaded.extract_features(batch).bev, model.extract_features(batch).bev)
        probabilities = loaded(batch).probabilities
    assert probabilities.shape == (len(batch.points), len(model.spec.taxonomy.classes))
    assert set(model.compute_batch_losses(batch)) >= {"detection", "semantic"}
