"""One folder for each family of models. `registry.py` lists them, and `family.py` says what each declares."""
