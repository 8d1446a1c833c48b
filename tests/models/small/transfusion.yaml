extends: transfusion
model:
  backbone: {widths: [8, 16, 32], blocks: [0, 1, 1], out_width: 32}
  neck: {widths: [32, 64], depths: [2, 2], up_widths: [24, 24]}
  heads:
    detection: {queries: 48, width: 32, attention_heads: 2, feed_forward: 64, branch_width: 32, dropout: 0}
train: {steps: 300, optimizer: muon, learning_rate: 0.012, warmup: 0.1, frozen_norms: 0.2}
