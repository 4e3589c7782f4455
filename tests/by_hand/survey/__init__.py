"""Every command and the API, timed as whole calls beside a peer or a limit. `__main__.py` says how to run it."""
