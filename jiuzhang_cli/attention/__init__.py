"""Who attends to whom. No Torch."""
