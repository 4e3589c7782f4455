"""Ponds, steps and the scheduler. Nothing here knows a model or a modality."""
