"""The box formats of 3D annotation tools: SUSTechPOINTS, labelCloud and CVAT."""
