extends: voxelnet
data:
  grid: {voxel: [0.4, 0.4, 0.8]}
model:
  encoder: {widths: [8, 16, 16]}
  backbone: {width: 8}
  neck: {widths: [32, 32, 48], depths: [2, 2, 2], up_widths: [16, 16, 16]}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
