"""HunyuanImage-3.0: one decoder that writes text and denoises pictures, with a VAE and a vision tower beside it."""
