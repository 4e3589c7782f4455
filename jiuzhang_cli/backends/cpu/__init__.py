"""The tuned CPU backend.

`backend.py` picks one of `kernels/` for each step. Most kernels turn their step into ops, each a call of a routine in
`compiled/`. A run of ops is a `program.py`, which a `team.py` of threads works through with no Python in between.
`cache.py` links the routines' machine code from disk, and compiles whatever is missing there.
"""
