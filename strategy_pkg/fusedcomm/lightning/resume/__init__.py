"""Carrying on from a checkpoint as if nothing had happened. docs/resume.md is the contract."""
