# @package _global_
# Apart from the group, so that an app's own strategy/fusedcomm.yaml can build on it.
defaults:
  - /fusedcomm_options
  - _self_

trainer:
  strategy: ${fusedcomm.strategy:${strategy}}

hydra:
  callbacks:
    fusedcomm:
      _target_: hydra_plugins.fusedcomm_hydra.sweep.OneLaunchPerJob
