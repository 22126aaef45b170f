_target_: examples.gpt2.Text
# Any UTF-8 text.
path: LICENSE
tokenizer: ${model.name}
length: 64
# For each rank.
batch_size: 2
