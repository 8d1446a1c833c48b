extends: lss
data:
  grid: {voxel: [0.8, 0.8, 20]}
model:
  camera:
    backbone: {type: small_resnet, widths: [8, 16, 24], blocks: [0, 0, 0]}
    neck: {width: 24, stride: 8}
    view_transform: {width: 16, depth_bins: {low: 1, high: 29, step: 1}}
  neck: {widths: [24, 32], depths: [1, 2], strides: [1, 2], up_widths: [16, 16]}
  heads:
    detection: {width: 32, separate_branches: false, yaw_axis: true, regression_radius: 1, box_weight: 1}
    map: {width: 32, upsample: 4}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, schedule: one_cycle, warmup: 0.1, frozen_norms: 0.2}
