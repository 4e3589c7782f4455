"""What the tests share: small checkpoints, generated cases and ways to run `jz`."""
