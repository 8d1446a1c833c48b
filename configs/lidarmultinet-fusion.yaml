# LidarMultiNet with BEVFusion's camera branch. Global Context Pooling returns the fused map to the voxels, so boxes,
# panoptic labels and the map all use both sensors.
extends: lidarmultinet.yaml

data:
  cameras: {image_size: [256, 704]}

augment:
  drop_cameras: {single: 0.05, all: 0.1}

model:
  camera:
    backbone: {type: swin, pretrained: swin_tiny_patch4_window7_224.ms_in1k}
    neck: {type: image_pyramid, width: 256}
    view_transform: {type: depth_lss, width: 80}

recipes:
  default:
    train:
      learning_rate_scales: {camera.backbone: 0.03}
  nuscenes:
    data:
      cameras: {resize_width: 768, crop: bottom}
