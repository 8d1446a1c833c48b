# The first stage of the starter model. It reads its datasets from ./data; docs/starter.md has the whole recipe.
extends: lidarmultinet-tiny.yaml

data:
  grid: {low: [-64, -64, -3.2], high: [64, 64, 4], voxel: [0.2, 0.2, 0.15]}
  sweeps: 1
  classes:
    things: [vehicle, pedestrian, two_wheeler]
    stuff: [road, sidewalk, terrain, vegetation, building, fence, pole]
    coarse:
      any_stuff: [road, sidewalk, terrain, vegetation, building, fence, pole]
      manmade: [building, fence, pole]
      nature: [terrain, vegetation]
      other_ground: [road, sidewalk, terrain]
    map_layers: [drivable_area, divider, ped_crossing, walkway]
  simulator: {beams: [32, 64], randomise_sensor: true, val_frames: 16}
  sources:
    - {type: simulated, weight: 3}
    - path: data/semantickitti
      weight: 3
      rename:
        {car: vehicle, truck: vehicle, other-vehicle: vehicle, person: pedestrian, bicycle: two_wheeler,
         motorcycle: two_wheeler, bicyclist: two_wheeler, motorcyclist: two_wheeler, parking: road, trunk: vegetation,
         traffic-sign: pole}
    - path: data/kitti
      weight: 2
      rename:
        {car: vehicle, van: vehicle, truck: vehicle, tram: vehicle, cyclist: two_wheeler, person_sitting: pedestrian}
    - path: data/nuscenes
      weight: 1
      train_scenes: [scene-0523]
      val_scenes: [scene-0916]
      rename:
        {car: vehicle, truck: vehicle, bus: vehicle, trailer: vehicle, construction_vehicle: vehicle,
         vehicle.emergency.ambulance: vehicle, vehicle.emergency.police: vehicle, bicycle: two_wheeler,
         motorcycle: two_wheeler, barrier: fence, traffic_cone: null}
    - path: data/nuscenes_11class
      weight: 1
      # Id 3 holds barriers and cones, and id 10 is mostly the ego vehicle's roof.
      labels: [road, sidewalk, manmade, manmade, nature, pedestrian, two_wheeler, vehicle, vehicle, vehicle, null]
      sensor: {forward: y, height: 1.84, carrier: [2.2, 1.0]}
      columns: 4
      intensity_max: 255

augment:
  scale: 0.08
  shift: [0.5, 0.5, 0.15]
  paste: {count: 0, counts: {vehicle: 8, pedestrian: 6, two_wheeler: 4}, fade: 0.1, database_frames: 400}
  polar_mix: 0.3
  laser_mix: 0.1
  drop_beams: 0.25
  drop_points: 0.2
  intensity_gain: 1.4
  intensity_gamma: 1.3
  drop_intensity: 0.1

model:
  backbone: {widths: [32, 48, 64], blocks: [0, 1, 2], decoder_widths: [48, 32, 32]}
  neck: {widths: [48, 64], depths: [3, 4], up_width: 24}
  heads:
    detection: {width: 48, box_weight: 0.5}
    instance: {width: 32}
    map: {width: 24}
  fusion: {min_points: 10}

train:
  steps: 8500
  batch_size: 2
  learning_rate: 0.008
  weight_decay: 0.05
  warmup: 0.03
  frozen_norms: 0.3
  validations: 8
