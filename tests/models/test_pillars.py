"""Tests of the parts of multitask-pillars against naive reference implementations."""

import pytest
import torch

from lidarpan import InputError
from lidarpan.config import load_config
from lidarpan.models.network import Network
from lidarpan.structures.batch import Batch
from lidarpan.training.settings import RunSettings
from lidarpan_ops.conv import InverseConv3d, SparseConv3d, SubmanifoldConv3d
from tests.support import builders


def build_network(*overrides):
    settings = RunSettings.parse(load_config(builders.SMALL_MODELS["multitask-pillars"], overrides), "test")
    torch.manual_seed(0)
    return Network(settings.build_model_spec(builders.get_dataset().info)).eval()


def test_model_has_no_sparse_convolution():
    assert not any(
        isinstance(layer, SparseConv3d | SubmanifoldConv3d | InverseConv3d) for layer in build_network().modules()
    )


@pytest.mark.parametrize("factor", [1, 2, 4])
@torch.no_grad()
def test_decoder_combines_voxel_pillar_and_bev_features(factor):
    model = build_network(f"model.neck.out_stride={factor}")
    full_batch = builders.build_batch()
    batch = Batch(full_batch.points[::5], full_batch.batch_index[::5], 2)
    voxels = model.build_voxel_indices(batch)
    backbone = model.backbone
    features = model.extract_features(batch, voxels)
    voxel_features = backbone.lift(model.encoder(batch.points, voxels).features)
    coordinates = voxels.level.coordinates()[:, :3]
    assert len(coordinates.unique(dim=0)) < len(coordinates) - 50

    canvas = torch.zeros(2, voxel_features.shape[1], *model.spec.grid.shape[1::-1])
    for voxel_index, (batch_index, x, y) in enumerate(coordinates.tolist()):
        canvas[batch_index, :, y, x] = voxel_features[(coordinates == coordinates[voxel_index]).all(1)].amax(0)
    input_block = model.neck.levels[0][0]
    torch.testing.assert_close(input_block(features.stages[-1]), input_block.norm(input_block.layer(canvas)).relu())

    batch_index, x, y = coordinates.T
    context = model.neck.context(features.bev[batch_index, :, y // factor, x // factor])
    pillar_context = backbone.merge(torch.cat([canvas[batch_index, :, y, x], context], 1))
    torch.testing.assert_close(
        features.voxel_features, backbone.decoder(torch.cat([voxel_features, pillar_context], 1))
    )


def test_voxels_in_one_pillar_learn_different_classes():
    model = build_network("model.tasks=[semantic]").train()
    classes = builders.get_dataset().info.taxonomy.classes
    xy = torch.rand(100, 2).repeat(2, 1) * 20 - 10
    points = torch.cat([xy, torch.tensor([[-1.7, 0, 0], [1.5, 0, 0]]).repeat_interleave(100, 0)], 1)
    expected = torch.tensor([classes.index("road"), classes.index("vegetation")]).repeat_interleave(100).int()
    batch = Batch(points, torch.zeros(200, dtype=torch.int32), 1, semantic=expected)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    voxels = model.build_voxel_indices(batch)
    for _ in range(15):
        optimizer.zero_grad()
        sum(model.compute_batch_losses(batch, voxels)["semantic"].values()).backward()
        optimizer.step()
    with torch.no_grad():
        assert torch.equal(model(batch).semantic, expected)


def test_pillar_pooling_rejects_pillar_encoder_for_point_labels():
    with pytest.raises(InputError, match="one voxel in each pillar"):
        build_network("model.encoder={type: pillar}")
