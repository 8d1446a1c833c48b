# Boxes, panoptic labels and the map on pillars. It has no sparse convolution.
extends: base/detection.yaml

data:
  grid: {voxel: [0.2, 0.2, 0.2]}

model:
  encoder: {type: point_mlp, width: 32}
  backbone: {type: pillar_pooling, width: 64, decoder_widths: [64, 64]}
  neck: {type: pillar_context, widths: [64, 128, 256], depths: [4, 6, 6], strides: [2, 2, 2], up_widths: [64, 64, 64]}
  heads:
    detection: {type: center, separate_branches: false, yaw_axis: true}
    semantic: {type: point_semantic}
    instance: {type: center_offset}
    map: {type: bev_map, width: 32, depth: 2, upsample: 1}

train:
  epochs: 20
  batch_size: 4
  learning_rate: 0.003

recipes:
  default:
    train: {global_batch_size: 32}
  kitti:
    train: {epochs: 80}
  nuscenes:
    augment: {rotation: 0.3925, scale: 0.05, shift: [0, 0, 0]}
    train: {learning_rate: 0.001}
  waymo:
    train: {epochs: 30}
