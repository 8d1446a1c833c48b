"""The inference operators in plain PyTorch, as an oracle for the kernels and as the source of ONNX graphs.

Each function has the name and the signature of its operator, and `mode.ReferenceMode` substitutes them. They use only
tensor operations that export to standard ONNX. Key tables and kernel maps have layouts of their own, so those that were
built in the mode cannot be passed to the kernels.
"""
