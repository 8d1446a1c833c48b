extends: lidarmtl
data:
  grid: {voxel: [0.2, 0.2, 0.2]}
model:
  backbone: {widths: [16, 16, 32], blocks: [0, 1, 1], out_width: 32}
  neck: {widths: [32, 64], depths: [2, 2], up_widths: [24, 24]}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
