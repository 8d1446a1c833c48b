# LidarMultiNet (Ye et al., 2022) at the paper's sizes. Classes, grid and sweeps come from the dataset, and a head
# for which it has no labels is omitted.
extends: base/detection.yaml

model:
  encoder: {type: point_mlp, width: 16}
  backbone:
    type: sparse_unet
    widths: [32, 64, 128, 256]
    blocks: [2, 2, 2, 2]
    decoder_widths: [128, 64, 32, 32]
  neck: {type: global_context, widths: [128, 256], depths: [6, 6], up_width: 256}
  heads:
    detection: {type: center, width: 64}
    semantic: {type: point_semantic}
    instance: {type: center_offset}
    bev_semantic: {type: bev_semantic, width: 64}
    map: {type: bev_map, width: 128, depth: 2}
  refinement: {type: box_refinement, width: 128}

train:
  epochs: 20
  batch_size: 2
  balancer: uncertainty
  learning_rate: 0.003
  weight_decay: 0.01

recipes:
  default:
    train: {global_batch_size: 16}
  semantickitti:
    augment:
      paste: {count: 2}
  kitti:
    augment:
      paste: {fade: 0.2}
    train: {epochs: 80}
  nuscenes:
    augment:
      paste: {fade: 0.2}
  waymo:
    data: {sweeps: 3}
    augment:
      shift: [0.5, 0.5, 0.5]
      paste: {fade: 0.2}
