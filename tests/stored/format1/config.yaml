model:
  encoder:
    type: point_mlp
    width: 4
  backbone:
    type: sparse_unet
    widths:
    - 4
    - 4
    blocks:
    - 0
    - 1
    decoder_widths:
    - 4
    - 4
    down_kernel: 2
  neck:
    type: global_context
    widths:
    - 4
    - 4
    depths:
    - 1
    - 1
    up_width: 4
  heads:
    detection:
      type: center
      width: 4
      separate_branches: false
      yaw_axis: true
      regression_radius: 1
      box_weight: 1.0
      iou_weight: 1.0
      iou_power: 0.5
      min_heat: 0.01
      max_candidates: 4096
      nms_iou: 0.1
    semantic:
      type: point_semantic
      class_balance: 0.5
    instance:
      type: center_offset
      width: 4
    bev_semantic:
      type: bev_semantic
      class_balance: 0.5
      width: 4
    map:
      type: bev_map
      width: 4
      depth: 1
      upsample: 1
  tasks: null
  refinement:
    type: box_refinement
    width: 4
  fusion:
    min_score: 0.3
    cluster_cell: 0.25
    min_points: 1
data:
  sources: []
  train_scenes: null
  val_scenes: null
  sweeps: null
  classes: null
  grid:
    low:
    - -20.0
    - -12.8
    - -3.0
    high:
    - 21.2
    - 12.8
    - 1.8
    voxel:
    - 0.8
    - 0.8
    - 0.8
  simulator:
    seed: 0
    train_frames: 4
    val_frames: 2
    beams: 16
    columns: 256
    randomise_sensor: false
    scene_frames: 2
    interval: 0.5
augment:
  mirror_x: null
  mirror_y: null
  rotation: null
  scale: 0.05
  shift:
  - 0.2
  - 0.2
  - 0.1
  object_shift: 0.0
  object_rotation: 0.0
  paste:
    count: 0
    counts: {}
    fade: 0.2
    min_points: 5
    database_frames: 100
    database_objects: 2000
  laser_mix: 0.0
  polar_mix: 0.0
  drop_sweeps: 0.5
  drop_beams: 0.0
  drop_points: 0.0
  intensity_gain: 1.0
  intensity_gamma: 1.0
  drop_intensity: 0.0
  balance: 0.0
train:
  epochs: 20.0
  steps: 60
  batch_size: 1
  optimizer: muon
  learning_rate: 0.012
  warmup: 0.1
  weight_decay: 0.01
  gradient_clip: 10.0
  frozen_norms: 0.2
  seed: 0
  device: cpu
  workers: null
  validations: 1
  save_every_s: 600.0
