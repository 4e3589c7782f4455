"""The loops around plans: sampling, denoising, and files in and out."""
