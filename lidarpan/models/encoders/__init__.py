"""Encoders, which compute voxel features from points."""
