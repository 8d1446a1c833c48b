extends: matrixvt
data:
  grid: {voxel: [0.8, 0.8, 8]}
model:
  camera:
    backbone: {type: small_resnet, widths: [8, 16, 24], blocks: [0, 0, 0]}
    neck: {width: 24, stride: 4}
    view_transform: {width: 16, hidden_width: 24, depth_bins: {high: 30, step: 1}, depth_blocks: 1, column_blocks: 1}
  neck: {widths: [24, 32], depths: [1, 2], strides: [1, 2], up_widths: [16, 16]}
  heads:
    detection: {width: 16}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, schedule: one_cycle, warmup: 0.1, frozen_norms: 0.2}
