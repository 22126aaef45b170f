defaults:
  - trainer: default
  - data: digits
  - model: cnn  # after the data, so that a model can bring its own
  - _self_

seed: 0
# A file, or "last" for the latest one in checkpoint_dir.
ckpt_path: null
# Outside the run's own folder, so that a later run finds it.
checkpoint_dir: outputs/checkpoints
