"""The public functions for plain PyTorch programs."""
