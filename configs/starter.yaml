# The second stage of the starter model, on frames that the first has completed. docs/starter.md has the whole recipe.
extends: starter-base.yaml

data:
  simulator: {beams: [16, 32, 64, 128], seed: 1, train_frames: 8000}
  sources:
    - {type: simulated, weight: 2.2}
    - {path: data/completed/semantickitti, weight: 3, train_only: true, rename: {unsure: null}}
    - {path: data/completed/kitti, weight: 2.6, train_only: true, rename: {unsure: null}}
    - {path: data/completed/nuscenes, weight: 1.2, train_only: true, rename: {unsure: null}}
    - {path: data/completed/nuscenes_11class, weight: 1, train_only: true, rename: {unsure: null}}

augment:
  scale: 0.1
  shift: [0.5, 0.5, 0.1]
  tilt: 0.04
  paste: {counts: {vehicle: 6, pedestrian: 8, two_wheeler: 4}}
  polar_mix: 0.35
  laser_mix: 0.15
  drop_beams: 0.3
  intensity_gain: 1.8
  intensity_gamma: 1.5
  drop_intensity: 0.35

model:
  refinement: null
  heads:
    detection: {score_powers: {vehicle: 2, pedestrian: 1.3, two_wheeler: 1.3}}
  finds_ground: true
  quarter_turns: true

train:
  init: runs/starter-base/last.safetensors
  balancer: fixed
  task_weights: {detection: 0.6, instance: 0.5, bev_semantic: 0.3, map: 0.8}
  steps: 7000
  seed: 1
  learning_rate: 0.005
  warmup: 0.02
  frozen_norms: 0.45
