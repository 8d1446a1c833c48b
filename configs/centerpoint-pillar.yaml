# CenterPoint (Yin et al., 2021) on pillars of unlimited height, with a map of 0.8 m cells.
extends: centerpoint-voxel.yaml

data:
  grid: {voxel: [0.2, 0.2, 8]}

model:
  encoder: {type: pillar, widths: [64, 64], crops_height: false}
  backbone: {type: none}
  neck: {widths: [64, 128, 256], depths: [4, 6, 6], strides: [2, 2, 2], up_widths: [128, 128, 128], out_stride: 4}

recipes:
  nuscenes:
    data:
      grid: {low: [-51.2, -51.2, -5], high: [51.2, 51.2, 3]}
    augment: {rotation: 0.3925, scale: 0.05, shift: [0, 0, 0]}
  waymo:
    data:
      grid: {low: [-74.88, -74.88, -2], high: [74.88, 74.88, 4], voxel: [0.32, 0.32, 6]}
    model:
      neck: {strides: [1, 2, 2], out_stride: 1}
    train: {batch_size: 2, global_batch_size: 16}
