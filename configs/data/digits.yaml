_target_: examples.digits.Digits
# For each rank.
batch_size: 16
num_workers: 0
