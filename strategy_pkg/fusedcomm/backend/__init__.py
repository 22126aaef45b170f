"""fusedcomm as a torch.distributed backend."""
