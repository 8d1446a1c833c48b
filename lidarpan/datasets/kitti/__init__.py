"""KITTI's object and tracking benchmarks."""
