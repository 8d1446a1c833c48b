# BEVFusion (Liu et al., 2023): TransFusion-L with a camera branch, and a map head. The published recipe fine-tunes a
# trained TransFusion-L, so pass one to --init.
extends: transfusion.yaml

data:
  cameras: {image_size: [256, 704]}

augment:
  paste: {count: 0}
  drop_cameras: {single: 0.05, all: 0.1}

model:
  camera:
    backbone: {type: swin, pretrained: swin_tiny_patch4_window7_224.ms_in1k}
    neck: {type: image_pyramid, width: 256}
    view_transform: {type: depth_lss, width: 80, openpcdet_geometry: true}
  neck: {fuser: true}
  heads:
    map: {type: bev_map}

train:
  epochs: 6
  batch_size: 3
  learning_rate: 0.0001
  schedule: cosine
  warmup: 0.016

recipes:
  default:
    train: {global_batch_size: 24}
  nuscenes:
    data:
      cameras: {resize_width: 768, crop: bottom}
