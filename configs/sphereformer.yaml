# SphereFormer (Lai et al., 2023) for point classes.
data:
  grid: {voxel: [0.1, 0.1, 0.1]}

model:
  encoder: {type: voxel_mean}
  backbone:
    type: sphere_unet
    stem: 1
    widths: [32, 64, 128, 256, 256]
    blocks: [2, 2, 2, 2, 2]
    widen_on_entry: true
    decoder_widths: [256, 128, 64, 32]
    cubic_window: 6
    radial_window: [2, 2, 120]
    angle_growth: 2
    drop_path: 0.2
  heads:
    semantic: {type: point_semantic}

train:
  epochs: 50
  batch_size: 4
  learning_rate: 0.002
  warmup: 0.1

recipes:
  default:
    augment: {shift: [0.1, 0.1, 0.1], drop_sweeps: 0}
    train:
      global_batch_size: 8
      min_steps_per_epoch: 100
      schedule: polynomial
      learning_rate: 0.006
      learning_rate_scales: {backbone.attention: 0.1}
      warmup: 0
      sync_norms: true
  semantickitti:
    data:
      grid: {voxel: [0.05, 0.05, 0.05]}
    model:
      backbone: {radial_window: [2, 2, 80], angle_growth: 1.5}
    train: {batch_size: 2, weight_decay: 0.02}
  nuscenes:
    data: {sweeps: 1}
    train: {global_batch_size: 16}
  waymo:
    model:
      backbone: {radial_window: [1.5, 1.5, 80], angle_growth: 1.5}
    train: {batch_size: 2}
