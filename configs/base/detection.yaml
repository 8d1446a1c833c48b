# OpenPCDet's augmentation for each dataset, which the detectors and multi-task models share. See docs/recipes.md.
recipes:
  default:
    train: {min_steps_per_epoch: 100}
  kitti:
    augment:
      mirror_x: false
      mirror_y: true
      rotation: 0.78539816
      shift: [0, 0, 0]
      drop_sweeps: 0
      paste: {counts: {car: 20, pedestrian: 15, cyclist: 15}, fade: 0}
  nuscenes:
    augment:
      balance: 1
      extend_epoch: true
      rotation: 0.78539816
      scale: 0.1
      shift: [0.5, 0.5, 0.5]
      drop_sweeps: 0
      paste:
        counts:
          {car: 2, truck: 3, construction_vehicle: 7, bus: 4, trailer: 6, barrier: 2, motorcycle: 6, bicycle: 6,
           pedestrian: 2, traffic_cone: 2}
        fade: 0
  waymo:
    data: {point_features: [elongation]}
    augment:
      rotation: 0.78539816
      shift: [0, 0, 0]
      drop_sweeps: 0
      paste: {counts: {vehicle: 15, pedestrian: 10, cyclist: 10}, fade: 0}
