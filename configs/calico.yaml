# CALICO (Sun et al., 2023): pre-trains BEVFusion's branches without labels. Point-region contrast trains the LiDAR
# branch, which is then frozen and distilled into the camera branch, if the data has images. See docs/pretraining.md.
extends: bevfusion.yaml

augment:
  regions: {}
  rotation: null
  scale: 0.1
  drop_points: 0.2
  drop_cameras: {single: 0, all: 0}
  balance: 0

model:
  camera:
    feeds_neck: false
    view_transform: {lidar_widths: null}
  heads:
    detection: null
    map: null
    contrast: {type: region_contrast}
    distillation: {type: region_distillation}

train:
  epochs: 40
  balancer: fixed
  learning_rate: 0.001
  warmup: 0.05
