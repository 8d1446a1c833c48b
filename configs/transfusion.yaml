# TransFusion-L (Bai et al., 2022): CenterPoint's trunk under a head of queries, matched one to one with the objects.
extends: centerpoint-voxel.yaml

model:
  heads:
    detection: {type: query}

train:
  gradient_clip: 35

recipes:
  nuscenes:
    augment:
      paste: {fade: 0.25}
