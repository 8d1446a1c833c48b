# Every part of LidarMultiNet, small enough to learn something in five minutes on two cores.
extends: lidarmultinet.yaml
recipes: null

data:
  grid: {voxel: [0.2, 0.2, 0.2]}

augment:
  # A heading is learned only from many examples, and a short run sees few frames.
  paste: {count: 10, fill_quota: false, database_frames: 100, database_objects: 2000}

model:
  backbone: {widths: [16, 32, 48], blocks: [0, 1, 1], decoder_widths: [32, 16, 16], down_kernel: 2}
  neck: {widths: [32, 64], depths: [2, 3], up_width: 16}
  heads:
    detection: {width: 32, separate_branches: false, yaw_axis: true, regression_radius: 1, box_weight: 1}
    semantic: {class_balance: 0.5}
    instance: {width: 16}
    bev_semantic: {width: 16, class_balance: 0.5}
    map: {width: 16, depth: 1}
  refinement: {width: 32}

train:
  steps: 1200
  batch_size: 1
  optimizer: muon
  learning_rate: 0.012
  warmup: 0.1
  frozen_norms: 0.2
  validations: 4
