# @package _global_
# For an app that makes its strategy from the `strategy` node, and passes it to the Trainer itself.
