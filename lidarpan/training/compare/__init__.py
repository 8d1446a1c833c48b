"""Comparison of a multi-task model with single-task models trained on the same data."""
