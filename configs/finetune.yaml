# Fine-tunes the model that --init names. With no architecture here, that, the grid and the sweeps are the model's own;
# the classes are the data's.
train:
  init: starter
  steps: 1000
  batch_size: 2
  optimizer: muon
  learning_rate: 0.003
  warmup: 0.05
  frozen_norms: 0.3
  validations: 5
