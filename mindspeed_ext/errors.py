"""The errors that users are meant to read."""


class ConfigError(ValueError):
    """A flag, file or environment that cannot work. The message names the cause."""
