# What the camera-only models share: no LiDAR branch, one frame, and fixed task weights.
data:
  sweeps: 1

model:
  encoder: null
  backbone: null

train:
  balancer: fixed

recipes:
  default:
    train: {min_steps_per_epoch: 100}
