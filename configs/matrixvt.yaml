# MatrixVT (Zhou et al., 2023): BEVDepth's depth supervision, with a view transform of matrix products.
extends: base/camera-only.yaml

data:
  grid: {voxel: [0.8, 0.8, 8]}
  cameras: {image_size: [256, 704]}

augment:
  rotation: 0.3925
  shift: [0, 0, 0]

model:
  camera:
    backbone: {type: timm, name: resnet50.tv_in1k}
    neck: {type: image_pyramid, width: 512, stride: 16}
    view_transform: {type: matrix}
  neck:
    type: residual_pyramid
    widths: [80, 160, 320, 640]
    depths: [1, 3, 3, 3]
    strides: [1, 2, 2, 2]
    up_widths: [64, 64, 64, 64]
  heads:
    detection: {type: center_groups}
    depth: {type: depth}

train:
  epochs: 24
  batch_size: 8
  learning_rate: 0.0002
  schedule: polynomial
  warmup: 0

recipes:
  default:
    train: {global_batch_size: 64}
  nuscenes:
    data:
      grid: {low: [-51.2, -51.2, -5], high: [51.2, 51.2, 3]}
      cameras: {crop: bottom}
    augment:
      balance: 1
      extend_epoch: true
      cameras: {resize: [0.88, 1.25]}
    train: {ema: 0.999}
