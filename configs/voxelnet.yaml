# VoxelNet (Zhou and Tuzel, 2018): VFE layers, dense 3D convolutions, a 2D network and anchors.
extends: base/anchors.yaml

data:
  grid: {voxel: [0.2, 0.2, 0.4]}

model:
  encoder: {type: vfe, widths: [32, 128, 128]}
  backbone: {type: dense_middle, width: 64}
  neck: {type: bev_pyramid, widths: [128, 128, 256], depths: [4, 6, 6], strides: [2, 2, 2], up_widths: [256, 256, 256]}
  heads:
    detection: {type: anchor}

train:
  batch_size: 2
  learning_rate: 0.003

recipes:
  default:
    train: {global_batch_size: 16}
