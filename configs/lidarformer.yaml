# LiDARFormer (Zhou et al., 2023): LidarMultiNet with attention between voxels and the BEV map, and between tasks.
extends: lidarmultinet.yaml

model:
  neck: {type: cross_space, widths: [128, 256], depths: [6, 6], up_width: 256, blocks: 2, heads: 4, head_width: 32}
  exchange: {type: cross_task, layers: 3, heads: 4, head_width: 32, centres: 500}
  heads:
    semantic: {type: class_query}
    bev_semantic: null  # the exchange has its own, from which the class queries start
  refinement: null
