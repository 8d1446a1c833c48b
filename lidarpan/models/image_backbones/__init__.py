"""Image backbones, which compute multi-scale features from camera images."""
