"""View transforms, which compute a bird's-eye-view feature map from image features."""
