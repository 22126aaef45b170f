"""Gives every Hydra app the `strategy=fusedcomm` config group.

Hydra imports this package in every app, so it loads neither torch nor Lightning.
"""
