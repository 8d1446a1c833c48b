extends: bevfusion
model:
  backbone: {widths: [8, 16, 32], blocks: [0, 1, 1], out_width: 16}
  camera:
    backbone: {width: 8, depths: [2, 1, 1], heads: [1, 1, 2], window: 3, drop_path: 0, pretrained: null}
    neck: {width: 8}
    view_transform: {width: 8, depth_bins: {high: 29, step: 2}, lidar_widths: [2, 4, 4], hidden_layers: 1}
  neck: {widths: [32, 64], depths: [2, 2], up_widths: [24, 24]}
  heads:
    detection: {queries: 48, width: 32, attention_heads: 2, feed_forward: 64, branch_width: 32, dropout: 0}
    map: {width: 32, depth: 1, upsample: 4}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, schedule: one_cycle, warmup: 0.1, frozen_norms: 0.2}
