extends: bevfusion-tiny
model:
  heads:
    map: {width: 32, upsample: 4}
train: {steps: 300}
