# BEVFusion's data flow with a depth head, small enough to learn something in ten minutes on a CPU.
data:
  grid: {voxel: [0.2, 0.2, 0.2]}
  cameras: {image_size: [64, 176]}

augment:
  drop_cameras: {single: 0.05, all: 0.1}

model:
  encoder: {type: point_mlp, width: 16}
  backbone: {type: sparse_unet, widths: [16, 32, 48], blocks: [0, 1, 1], decoder_widths: [32, 16, 16], down_kernel: 2}
  camera:
    backbone: {type: small_resnet, widths: [16, 32, 48, 64], blocks: [0, 0, 1, 0]}
    neck: {type: image_pyramid, width: 32}
    view_transform:
      type: depth_lss
      width: 16
      depth_bins: {step: 1}
      lidar_widths: [4, 16, 16]
      lidar_dropout: 0.25
      hidden_layers: 1
      oversample: 1
  neck: {type: global_context, widths: [32, 64], depths: [2, 3], up_width: 16}
  heads:
    detection: {type: center, width: 32, separate_branches: false, yaw_axis: true, regression_radius: 1, box_weight: 1}
    map: {type: bev_map, width: 16, depth: 1}
    depth: {type: depth}

train:
  steps: 1200
  batch_size: 1
  balancer: uncertainty
  optimizer: muon
  learning_rate: 0.012
  warmup: 0.1
  frozen_norms: 0.2
  validations: 2
