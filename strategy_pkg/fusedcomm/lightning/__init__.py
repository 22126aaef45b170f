"""fusedcomm as a Lightning strategy."""
