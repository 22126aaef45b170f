"""CUDA tensors: local kernels, the links between ranks' devices, and a Communicator over them."""
