# @package _global_
# `+strategy=fusedcomm` sets the Trainer's strategy. Options read `strategy.compression=bf16`.
defaults:
  - /fusedcomm_strategy
