# M2BEV (Xie et al., 2022): boxes and a map from voxels that each read one pixel, with no depth estimate.
extends: base/camera-only.yaml

data:
  grid: {voxel: [0.25, 0.25, 0.5]}
  cameras: {image_size: [896, 1600]}

augment:
  mirror_x: false
  mirror_y: false
  rotation: 0
  scale: 0
  shift: [0, 0, 0]
  cameras: null

model:
  camera:
    backbone: {type: timm, name: resnext101_32x4d.gluon_in1k}
    neck: {type: image_pyramid, width: 96, stride: 4}
    view_transform: {type: voxel_sampling}
  neck: {type: residual_pyramid, widths: [256], depths: [10], strides: [2], up_widths: [256]}
  heads:
    detection: {type: anchor, box_weight: 0.8, direction_weight: 0.8, nms_iou: 0.2}
    map: {type: bev_map, width: 256, depth: 4, upsample: 1}

train:
  epochs: 20
  batch_size: 1
  learning_rate: 0.001
  schedule: polynomial
  warmup: 0.014

recipes:
  default:
    train: {global_batch_size: 8, learning_rate_scales: {camera.backbone: 0.1}}
  nuscenes:
    data:
      grid: {low: [-50, -50, -4], high: [50, 50, 2]}
