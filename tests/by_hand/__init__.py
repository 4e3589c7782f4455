"""Checks that are too large for CI, or need a peer. Run each as `python -m tests.by_hand.NAME`."""
