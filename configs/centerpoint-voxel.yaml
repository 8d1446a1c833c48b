# CenterPoint (Yin et al., 2021) on the residual sparse encoder, with a center head for each group of classes.
extends: base/detection.yaml

model:
  encoder: {type: voxel_mean, headroom: 1}
  backbone: {type: sparse_encoder, residual: true, widths: [16, 32, 64, 128], blocks: [2, 2, 2, 2], out_width: 128}
  neck: {type: bev_pyramid, widths: [128, 256], depths: [6, 6], strides: [1, 2], up_widths: [256, 256]}
  heads:
    detection: {type: center_groups}

train:
  epochs: 20
  batch_size: 4
  learning_rate: 0.001

recipes:
  default:
    train: {global_batch_size: 32}
  kitti:
    data:
      grid: {voxel: [0.05, 0.05, 0.1]}
    train: {epochs: 80, learning_rate: 0.003}
  waymo:
    model:
      heads:
        detection: {groups: [[vehicle, pedestrian, cyclist]], box_weight: 2, nms_iou: 0.7}
    train: {epochs: 30, learning_rate: 0.003}
