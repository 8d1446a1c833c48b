# AOP-Net (Xu et al., 2023): one 3D backbone feeds a BEV detector and a range-view panoptic branch, whose instances
# fetch fine features for the detector.
extends: base/detection.yaml

model:
  encoder: {type: voxel_mean}
  backbone: {type: sparse_encoder, widths: [16, 32, 64, 128], blocks: [2, 2, 2, 2]}
  neck: {type: conv_mlp, widths: [128, 256], depths: [6, 11]}
  exchange: {type: range_panoptic, image: [32, 1024], widths: [32, 64, 128, 256], retrieved_cells: [25, 16]}
  heads:
    detection: {type: center, width: 64}
    semantic: {type: point_semantic}
    instance: {type: center_offset}

train:
  epochs: 20
  batch_size: 4
  learning_rate: 0.003
  weight_decay: 0.01

recipes:
  default:
    train: {global_batch_size: 32}
  kitti:
    train: {epochs: 80}
  nuscenes:
    train: {learning_rate: 0.001}
  waymo:
    train: {epochs: 30}
