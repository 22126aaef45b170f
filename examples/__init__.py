"""Models, data and scripts that show fusedcomm at work."""
