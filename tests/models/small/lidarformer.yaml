extends: lidarformer
model:
  backbone: {widths: [16, 32, 48], blocks: [0, 1, 1], decoder_widths: [32, 16, 16], down_kernel: 2}
  neck: {widths: [32, 64], depths: [2, 3], up_width: 16, blocks: 1, heads: 2, head_width: 8, samples: 2, feed_forward: 32}
  exchange: {layers: 1, heads: 2, head_width: 16, feed_forward: 32, centres: 64, class_balance: 0.5}
  heads:
    detection: {width: 32, separate_branches: false, yaw_axis: true, regression_radius: 1, box_weight: 1}
    semantic: {class_balance: 0.5}
    instance: {width: 16}
    map: {width: 32, depth: 1, upsample: 4}
train: {steps: 300, batch_size: 1, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
