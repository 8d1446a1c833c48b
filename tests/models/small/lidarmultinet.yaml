extends: lidarmultinet-tiny.yaml
model:
  heads:
    map: {width: 32, upsample: 4}
train: {steps: 300}
