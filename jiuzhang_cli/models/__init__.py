"""Architectures, as functions that build plans."""
