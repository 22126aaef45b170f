# @package _global_
defaults:
  - override /data: text

model:
  _target_: examples.gpt2.LanguageModel
  name: distilbert/distilgpt2
  lr: 5.0e-5

loss_weight_key: tokens

trainer:
  max_epochs: 1
checkpoint_dir: outputs/checkpoints/gpt2
