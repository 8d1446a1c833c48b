# MinkUNet18 (Choy et al., 2019), the baseline for point classes. MinkUNet34 has blocks: [0, 2, 3, 4, 6].
data:
  grid: {voxel: [0.05, 0.05, 0.05]}

model:
  encoder: {type: voxel_mean}
  backbone:
    type: residual_unet
    stem: 2
    widths: [32, 32, 64, 128, 256]
    blocks: [0, 2, 2, 2, 2]
    decoder_widths: [256, 128, 96, 96]
  heads:
    semantic: {type: point_semantic}

train:
  epochs: 36
  batch_size: 2
  learning_rate: 0.003
  warmup: 0.1

recipes:
  default:
    train: {global_batch_size: 16, min_steps_per_epoch: 100}
  semantickitti: &published
    data: {sweeps: 1}
    augment: {mirror_x: false, mirror_y: false, shift: [0, 0, 0], drop_sweeps: 0}
    train: {epochs: 15, optimizer: sgd, schedule: cosine, learning_rate: 0.24, warmup: 0.007, weight_decay: 0.0001}
  nuscenes: *published
  waymo: *published
