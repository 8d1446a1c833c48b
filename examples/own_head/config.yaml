extends: lidarmultinet-tiny

data:
  simulator: {beams: 32, train_frames: 200, val_frames: 8}

model:
  heads:
    height: {type: "object_height:ObjectHeight", width: 32}

train:
  validations: 1
