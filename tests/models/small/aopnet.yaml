extends: aopnet
model:
  backbone: {widths: [16, 24, 32], blocks: [0, 0, 1], out_width: 32}
  neck: {widths: [32, 48], depths: [2, 3], up_widths: [16, 16]}
  exchange: {image: [32, 256], widths: [16, 24, 32], retrieved_width: 8}
  heads:
    detection: {width: 32, separate_branches: false, yaw_axis: true, regression_radius: 1, box_weight: 1}
    semantic: {class_balance: 0.5}
    instance: {width: 16}
train: {steps: 300, batch_size: 1, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
