"""Deployment. `onnx_export.export_onnx` writes standard ONNX, and `runtime` runs it without torch."""
