_target_: examples.cnn.DigitsCNN
width: 32
lr: 0.01
