"""LiDAR kernels for PyTorch: Triton on CUDA devices, numba on the CPU.

Import from the submodules: `voxelize`, `scatter`, `sparse`, `conv`, `norm`, `attention`, `cluster`, `boxes`,
`assignment` and `bev_pool`. `spconv` is spconv 2's interface over them.
"""
