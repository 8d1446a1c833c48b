"""Inference with a trained network: preprocessing, prediction, test-time augmentation, streaming and tracking."""
