"""Recording, showing and comparing the steps of a run."""
