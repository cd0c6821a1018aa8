"""The exceptions that the library raises on purpose. Each is a `ValueError`."""


class InvalidInputError(ValueError):
    """An argument has an invalid type, shape or value."""


class InfeasibleConstraintsError(ValueError):
    """No clustering of the live points satisfies the requested constraints."""


class ProblemTooLargeError(ValueError):
    """The requested solve exceeds a documented size limit."""


class SolverTimeoutError(ValueError):
    """A solve did not finish within its time limit."""


class CorruptDataError(ValueError):
    """Stored bytes are truncated, fail their checksum or have an unknown format."""
