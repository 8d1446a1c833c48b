# Lift-Splat-Shoot (Philion and Fidler, 2020): a depth distribution for each pixel, with no depth supervision.
extends: base/camera-only.yaml

data:
  grid: {voxel: [0.5, 0.5, 20]}
  cameras: {image_size: [128, 352]}

augment:
  mirror_x: false
  mirror_y: false
  rotation: 0
  scale: 0
  shift: [0, 0, 0]
  cameras: {resize: [0.88, 1.02]}

model:
  camera:
    backbone: {type: timm, name: efficientnet_b0.ra_in1k}
    neck: {type: image_pyramid, width: 512, stride: 16}
    view_transform:
      type: depth_lss
      width: 64
      depth_bins: {low: 3.5, high: 44.5, step: 1}
      lidar_widths: null
      hidden_layers: 0
      oversample: 1
  neck: {type: residual_pyramid, widths: [64, 128, 256], depths: [3, 3, 3], strides: [2, 2, 2], up_widths: [64, 64, 128]}
  heads:
    detection: {type: center}
    map: {type: bev_map, depth: 1}

train:
  epochs: 24
  batch_size: 4
  learning_rate: 0.001
  schedule: cosine
  warmup: 0
  weight_decay: 1.0e-7
  gradient_clip: 5

recipes:
  nuscenes:
    data:
      grid: {low: [-50, -50, -10], high: [50, 50, 10]}
      cameras: {crop: bottom}
    augment:
      drop_cameras: {single: 0.167}
