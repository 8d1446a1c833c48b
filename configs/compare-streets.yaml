# For `lidarpan compare`: sparse simulated scans, a short range and a model that trains in about a minute on one core.
extends: lidarmultinet-tiny.yaml

data:
  grid: {low: [-38.4, -16, -2.4], high: [38.4, 16, 2.4], voxel: [0.2, 0.2, 0.3]}
  simulator: {beams: 32, columns: 512, scene_frames: 1, val_frames: 48}

augment:
  rotation: 0.2  # the street stays in the narrow grid

model:
  backbone: {widths: [16, 24, 32]}
  neck: {widths: [24, 48], depths: [2, 2]}
  heads:
    detection: {width: 24}
  refinement: null

train:
  steps: 650
