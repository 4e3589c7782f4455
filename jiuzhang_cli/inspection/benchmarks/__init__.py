"""Timing the engine, beside its peers."""
