# OpenPCDet's anchors, NMS and schedule for each dataset, which the anchor-based detectors share.
extends: detection.yaml

model:
  heads:
    detection: {type: anchor}

train:
  epochs: 80

recipes:
  kitti:
    model:
      heads:
        detection:
          anchors:
            car: {size: [3.9, 1.6, 1.56], bottom: -0.05, positive_iou: 0.6, negative_iou: 0.45}
            pedestrian: {size: [0.8, 0.6, 1.73], bottom: 1.13}
            cyclist: {size: [1.76, 0.6, 1.73], bottom: 1.13}
  nuscenes:
    model:
      heads:
        detection: {nms_iou: 0.2}
    augment: {rotation: 0.3925, scale: 0.05, shift: [0, 0, 0]}
    train: {epochs: 20}
  waymo:
    model:
      heads:
        detection:
          nms_iou: 0.7
          anchors:
            vehicle: {size: [4.7, 2.1, 1.7], positive_iou: 0.55, negative_iou: 0.4}
            pedestrian: {size: [0.91, 0.86, 1.73]}
            cyclist: {size: [1.78, 0.84, 1.78]}
    train: {epochs: 30}
