"""The Stable Diffusion pipeline."""
