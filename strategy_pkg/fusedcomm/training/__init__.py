"""Data-parallel training over a Communicator, free of Lightning."""
