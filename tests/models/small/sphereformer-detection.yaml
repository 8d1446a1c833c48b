extends: sphereformer-detection
model:
  backbone: {widths: [8, 32, 32], blocks: [0, 0, 1], out_width: 32}
  neck: {widths: [32, 64], depths: [2, 2], up_widths: [24, 24]}
  heads:
    detection: {width: 16}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
