extends: m2bev
data:
  grid: {voxel: [0.4, 0.4, 1.6]}
model:
  camera:
    backbone: {type: small_resnet, widths: [8, 16, 24], blocks: [0, 0, 0]}
    neck: {width: 8}
  neck: {widths: [24, 32], depths: [1, 2], strides: [2, 2], up_widths: [16, 16]}
  heads:
    map: {width: 32, depth: 1, upsample: 4}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, schedule: one_cycle, warmup: 0.1, frozen_norms: 0.2}
