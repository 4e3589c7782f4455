"""Stable Diffusion 1.x, 2.x and XL.

In the functions that build a plan, `w` is a scope in the checkpoint, `x` the activations and `c` the configuration.
"""
