# @package _global_
trainer:
  strategy: ${fusedcomm.strategy:${strategy}}
