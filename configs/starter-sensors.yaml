# The third stage of the starter model, on more sensors. docs/starter.md has the whole recipe.
extends: starter-base.yaml

data:
  simulator: {beams: [16, 32, 32, 40, 64, 64, 128], seed: 2, train_frames: 40000, scene_frames: 1, large_vehicles: true}
  # Every real source is train_only, so validation sees only simulated frames.
  sources:
    - {type: simulated, weight: 24}
    - {path: data/completed/semantickitti, weight: 16, train_only: true, rename: {unsure: null}}
    - {path: data/completed/kitti, weight: 16, train_only: true, rename: {unsure: null}}
    - {path: data/completed/nuscenes, weight: 9, train_only: true, rename: {unsure: null}}
    - {path: data/completed/nuscenes_11class, weight: 4, train_only: true, rename: {unsure: null}}
    - path: data/kitti_tracking
      weight: 2
      train_only: true
      train_scenes: ["0000"]
      rename: {car: vehicle, van: vehicle, truck: vehicle, tram: vehicle, cyclist: two_wheeler}
    - path: data/pandaset
      weight: 10
      train_only: true
      rename: &pandaset_classes
        {car: vehicle, pickup_truck: vehicle, medium_sized_truck: vehicle, semi_truck: vehicle, towed_object: vehicle,
         other_vehicle_construction_vehicle: vehicle, other_vehicle_uncommon: vehicle, emergency_vehicle: vehicle,
         bus: vehicle, train: vehicle, trolley: vehicle, tram_subway: vehicle, pedestrian_with_object: pedestrian,
         motorcycle: two_wheeler, motorized_scooter: two_wheeler, bicycle: two_wheeler,
         lane_line_marking: road, stop_line_marking: road, other_road_marking: road, ground: other_ground,
         driveway: other_ground, signs: pole, road_barriers: fence, temporary_construction_barriers: fence,
         pylons: manmade, cones: manmade, construction_signs: manmade, rolling_containers: manmade,
         other_static_object: manmade, other_vehicle_pedicab: null, personal_mobility_device: null,
         animals_bird: null, animals_other: null, smoke: null, exhaust: null, spray_or_rain: null, reflection: null}
    - {path: data/pandaset_solid, weight: 2, train_only: true, rename: *pandaset_classes}
    - path: data/nuscenes_0061
      weight: 7
      train_only: true
      reliable_headings: false
      rename:
        {vehicle_car: vehicle, vehicle_truck: vehicle, vehicle_construction: vehicle, vehicle_bus_rigid: vehicle,
         human_pedestrian_adult: pedestrian, human_pedestrian_construction_worker: pedestrian,
         vehicle_bicycle: two_wheeler, vehicle_motorcycle: two_wheeler, movable_object_barrier: fence,
         movable_object_trafficcone: manmade, movable_object_pushable_pullable: null, movable_object_debris: null}
    - {path: data/lyft_scene, weight: 4, train_only: true, rename: {car: vehicle, truck: vehicle}}
    - path: data/astyx
      weight: 6
      train_only: true
      rename:
        {car: vehicle, truck: vehicle, bus: vehicle, trailer: vehicle, towed_object: vehicle, other_vehicle: vehicle,
         person: pedestrian, cyclist: two_wheeler, motorcyclist: two_wheeler}

augment:
  scale: 0.1
  shift: [0.5, 0.5, 0.12]
  tilt: 0.04
  paste: {counts: {vehicle: 10, pedestrian: 10, two_wheeler: 5}, database_frames: 300}
  polar_mix: 0.35
  laser_mix: 0.15
  drop_beams: 0.3
  drop_points: 0.3
  intensity_gain: 1.8
  intensity_gamma: 1.5
  drop_intensity: 0.35

model:
  refinement: null
  heads:
    detection:
      direction_weight: 3
      score_powers: {vehicle: 2, pedestrian: 1.3, two_wheeler: 1.3}
  fusion: {fit_min_points: 150}
  finds_ground: true

train:
  init: runs/starter/last.safetensors
  balancer: fixed
  task_weights: {detection: 0.8, instance: 0.5, bev_semantic: 0.3, map: 0.6}
  steps: 3600
  batch_size: 2
  seed: 2
  learning_rate: 0.005
  warmup: 0.02
  frozen_norms: 0.45
  validations: 1
