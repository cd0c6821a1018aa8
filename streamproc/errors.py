"""The exceptions that report a condition which the user can correct or wait out."""


class UserError(ValueError):
    """An error whose message names the cause, the location and the remedy.

    The command line prints it without a traceback.
    """


class ConfigError(UserError):
    """A setting is invalid, or conflicts with a topic or with stored state."""


class InvalidQueryError(UserError):
    """A query has invalid options, or the stream cannot answer it."""


class KafkaUnavailableError(UserError):
    """Kafka cannot serve a request at present. A retry may succeed."""


class CorruptCheckpointError(UserError):
    """A checkpoint is truncated, fails its checksum or has an unknown format."""
