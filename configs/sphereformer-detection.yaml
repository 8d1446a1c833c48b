# SphereFormer (Lai et al., 2023) for boxes: CenterPoint with a transformer block after two stages of its encoder.
extends: centerpoint-voxel.yaml

model:
  backbone:
    type: sphere_encoder
    residual: true
    widths: [16, 32, 64, 128]
    blocks: [2, 2, 2, 2]
    out_width: 128
    attention_stages: [1, 2]
    cubic_window: 6
    radial_window: [2, 2, 120]
    angle_growth: 1.5
    drop_path: 0.1
