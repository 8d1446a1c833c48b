extends: multitask-pillars
model:
  encoder: {width: 16}
  backbone: {width: 16, decoder_widths: [32, 32]}
  neck: {widths: [16, 32, 48], depths: [2, 2, 2], up_widths: [16, 8, 8]}
  heads:
    detection: {width: 16, regression_radius: 1, box_weight: 1}
    semantic: {class_balance: 0.5}
    instance: {width: 16}
    map: {width: 16, depth: 1, upsample: 2}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
