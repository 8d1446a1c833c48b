# PointPillars (Lang et al., 2019): pillars, a 2D network and anchors. A pillar is as tall as the grid.
extends: base/anchors.yaml

data:
  grid: {voxel: [0.16, 0.16, 4]}

model:
  encoder: {type: pillar, widths: [64]}
  backbone: {type: none}
  neck: {type: bev_pyramid, widths: [64, 128, 256], depths: [4, 6, 6], strides: [2, 2, 2], up_widths: [128, 128, 128]}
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
      grid: {low: [0, -39.68, -3], high: [69.12, 39.68, 1]}
    augment:
      paste: {counts: {car: 15}}
  nuscenes:
    data:
      grid: {low: [-51.2, -51.2, -5], high: [51.2, 51.2, 3], voxel: [0.2, 0.2, 8]}
    model:
      neck: {out_stride: 4}
    train: {learning_rate: 0.001}
  waymo:
    data:
      grid: {low: [-74.88, -74.88, -2], high: [74.88, 74.88, 4], voxel: [0.32, 0.32, 6]}
    model:
      encoder: {widths: [64, 64]}
      neck: {strides: [1, 2, 2]}
    train: {batch_size: 2, global_batch_size: 16}
