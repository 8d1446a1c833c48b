# LidarMTL (Feng et al., 2021): SECOND, and five point tasks on a decoder. A head for which the data has no labels is
# omitted.
extends: second.yaml

data:
  grid: {voxel: [0.1, 0.1, 0.1]}

model:
  backbone: {type: lateral_unet, residual: false, widths: [16, 32, 64, 64], blocks: [1, 2, 2, 2], out_width: 128}
  heads:
    detection: {nms_iou: 0.1}
    foreground: {type: foreground}
    part_location: {type: part_location, weight: 10}
    drivable: {type: drivable}
    ground: {type: ground}
    ground_height: {type: ground_height, weight: 10}

train:
  balancer: uncertainty
  learning_rate: 0.01

recipes:
  kitti:
    augment:
      paste: {counts: {car: 15, pedestrian: 10, cyclist: 10}}
