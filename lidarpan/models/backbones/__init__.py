"""Backbones: multi-scale encoders of voxel features, and their decoders."""
