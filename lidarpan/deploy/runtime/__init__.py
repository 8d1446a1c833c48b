"""Runs an exported model from a scan to its final boxes and labels, with NumPy and an ONNX runtime alone.

Start from `model.ExportedModel`. Nothing here imports torch, numba or pydantic.
"""
