"""Necks, which compute a bird's-eye-view feature map from the coarsest voxels."""
