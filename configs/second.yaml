# SECOND (Yan et al., 2018): a plain sparse encoder and anchors.
extends: base/anchors.yaml

model:
  encoder: {type: voxel_mean, headroom: 1}
  backbone: {type: sparse_encoder, residual: false, widths: [16, 32, 64, 64], blocks: [1, 2, 2, 2], out_width: 128}
  neck: {type: bev_pyramid, widths: [128, 256], depths: [6, 6], strides: [1, 2], up_widths: [256, 256]}
  heads:
    detection: {type: anchor}

train:
  batch_size: 4
  learning_rate: 0.003

recipes:
  default:
    train: {global_batch_size: 32}
  kitti:
    data:
      grid: {voxel: [0.05, 0.05, 0.1]}
  nuscenes:
    data:
      grid: {low: [-51.2, -51.2, -5], high: [51.2, 51.2, 3], voxel: [0.1, 0.1, 0.2]}
