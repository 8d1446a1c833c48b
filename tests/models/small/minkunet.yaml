extends: minkunet
data:
  grid: {voxel: [0.2, 0.2, 0.2]}
model:
  backbone: {stem: 1, widths: [16, 16, 32, 48], blocks: [0, 1, 1, 1], decoder_widths: [32, 16, 16], decoder_blocks: 1}
train: {steps: 200, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
