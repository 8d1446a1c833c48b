"""Registry of built-in parts by kind and name, as import paths under `lidarpan.models` that are imported on demand."""

BUILT_IN = {
    "Encoder": {
        "point_mlp": "encoders.point:PointEncoder",
        "voxel_mean": "encoders.voxel:VoxelMean",
        "vfe": "encoders.voxel:VoxelFeatureEncoder",
        "pillar": "encoders.voxel:PillarEncoder",
    },
    "Backbone": {
        "sparse_unet": "backbones.unet:SparseUNet",
        "sparse_encoder": "backbones.encoder:SparseEncoder",
        "dense_middle": "backbones.dense:DenseMiddle",
        "none": "backbones.encoder:NoBackbone",
        "pillar_pooling": "backbones.pillars:PillarPooling",
        "residual_unet": "backbones.residual_unet:ResidualUNet",
        "sphere_unet": "backbones.sphere:SphereUNet",
        "sphere_encoder": "backbones.sphere:SphereEncoder",
        "lateral_unet": "backbones.lateral_unet:LateralUNet",
    },
    "Neck": {
        "global_context": "necks.context:GlobalContextPooling",
        "bev_pyramid": "necks.pyramid:BevPyramid",
        "pillar_context": "necks.pillar_context:PillarContext",
        "cross_space": "necks.cross_space:CrossSpaceTransformer",
        "conv_mlp": "necks.conv_mlp:ConvMlpPyramid",
        "residual_pyramid": "necks.residual:ResidualPyramid",
    },
    "ImageBackbone": {
        "small_resnet": "image_backbones.residual:SmallResNet",
        "swin": "image_backbones.swin:SwinTransformer",
        "timm": "image_backbones.timm_models:TimmBackbone",
    },
    "ImageNeck": {
        "image_pyramid": "necks.image_pyramid:ImagePyramid",
    },
    "ViewTransform": {
        "depth_lss": "view_transforms.depth_lss:DepthLss",
        "matrix": "view_transforms.matrix:MatrixTransform",
        "voxel_sampling": "view_transforms.voxel_sampling:VoxelSampling",
    },
    "Exchange": {
        "cross_task": "task_interaction.cross_task:CrossTaskDecoder",
        "range_panoptic": "task_interaction.range_panoptic:RangePanoptic",
    },
    "Head": {
        "center": "heads.center:CenterHead",
        "point_semantic": "heads.semantic:PointSemanticHead",
        "bev_semantic": "heads.semantic:BevSemanticHead",
        "center_offset": "heads.instance:CenterOffsetHead",
        "bev_map": "heads.bev_map:MapHead",
        "anchor": "heads.anchor:AnchorHead",
        "center_groups": "heads.center_groups:CenterGroupsHead",
        "query": "heads.query:QueryHead",
        "foreground": "heads.point_values:ForegroundHead",
        "part_location": "heads.point_values:PartLocationHead",
        "drivable": "heads.point_values:DrivableHead",
        "ground": "heads.point_values:GroundHead",
        "ground_height": "heads.point_values:GroundHeightHead",
        "class_query": "heads.class_query:ClassQueryHead",
        "depth": "heads.depth:DepthHead",
        "region_contrast": "heads.contrastive:RegionContrastHead",
        "region_distillation": "heads.contrastive:RegionDistillationHead",
    },
    "Refinement": {
        "box_refinement": "heads.refinement:BoxRefinement",
    },
}
