"""numba kernels. Each fills the outputs that the operator of the same name allocated."""
