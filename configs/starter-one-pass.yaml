# The last stage of the starter model: the same data for longer. docs/starter.md has the whole recipe.
extends: starter-sensors.yaml

data:
  simulator: {seed: 3}

model:
  heads:
    detection: {direction_weight: 0.5}

train:
  init: runs/starter-sensors/last.safetensors
  steps: 6000
  seed: 3
  learning_rate: 0.004
