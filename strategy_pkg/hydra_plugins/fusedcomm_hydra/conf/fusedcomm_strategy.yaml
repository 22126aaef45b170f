# @package _global_
# Apart from the group, so that an app's own strategy/fusedcomm.yaml can build on it.
defaults:
  - /fusedcomm_options
  - /fusedcomm_trainer
  - _self_

hydra:
  callbacks:
    fusedcomm:
      _target_: hydra_plugins.fusedcomm_hydra.sweep.OneLaunchPerJob
