# This backbone has no decoder, so the heads read only the BEV map.
data:
  grid: {voxel: [0.2, 0.2, 0.4]}
  simulator: {beams: 32, train_frames: 200, val_frames: 4}

model:
  encoder: {type: point_mlp, width: 16}
  backbone: {type: "plain_backbone:PlainBackbone", widths: [16, 32]}
  neck: {type: bev_pyramid, widths: [32], depths: [2], strides: [1], up_widths: [32]}
  heads:
    detection: {type: center, width: 32, separate_branches: false}
    semantic: {type: bev_semantic, width: 32}

train:
  learning_rate: 0.01
  validations: 1
