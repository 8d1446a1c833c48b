extends: centerpoint-pillar
model:
  encoder: {widths: [16, 16]}
  neck: {widths: [16, 32, 48], depths: [2, 2, 2], up_widths: [16, 16, 16]}
  heads:
    detection: {width: 16}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
