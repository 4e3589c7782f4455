"""FLUX.2 klein: Qwen3 as a text encoder, a transformer of double and single blocks, and a KL autoencoder."""
