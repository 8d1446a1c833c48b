extends: lidarmultinet-fusion
model:
  backbone: {widths: [16, 32, 48], blocks: [0, 1, 1], decoder_widths: [32, 16, 16], down_kernel: 2}
  camera:
    backbone: {width: 8, depths: [2, 1, 1], heads: [1, 1, 2], window: 3, drop_path: 0, pretrained: null}
    neck: {width: 8}
    view_transform: {width: 8, depth_bins: {high: 29, step: 2}, lidar_widths: [2, 4, 4], hidden_layers: 1}
  neck: {widths: [32, 64], depths: [2, 3], up_width: 16}
  heads:
    detection: {width: 32, separate_branches: false, yaw_axis: true, regression_radius: 1, box_weight: 1}
    semantic: {class_balance: 0.5}
    instance: {width: 16}
    bev_semantic: {width: 16, class_balance: 0.5}
    map: {width: 32, depth: 1, upsample: 4}
  refinement: {width: 32}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
