"""Qwen-Image-2.1.

In the functions that build a plan, `w` is a scope in the checkpoint, `x` the activations and `c` the configuration.
"""
