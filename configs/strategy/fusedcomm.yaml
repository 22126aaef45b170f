# @package _global_
# The group that the package ships, with this project's choice of options.
defaults:
  - /fusedcomm_strategy
  - _self_

strategy:
  exact_eval: true
  loss_weight_key: ${oc.select:loss_weight_key,null}  # a model may name one
