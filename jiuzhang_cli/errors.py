"""Failures that a user can mend. Each carries its exit code, and its message is all that is shown."""


class JzError(Exception):
    exit_code = 4


class UsageError(JzError):
    """A bad option or input."""

    exit_code = 2


class ModelError(JzError):
    """The model is missing, damaged, unsupported or of the wrong kind."""

    exit_code = 3


class RunError(JzError):
    """The run itself failed: memory, a non-finite value or a write."""

    exit_code = 4


class Shortfall(RunError):
    """No way of running the request fits the memory there is."""
