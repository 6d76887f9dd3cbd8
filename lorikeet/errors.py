"""The launcher's one expected failure."""


class LaunchError(Exception):
    """The server can't start or go on. The message is one sentence, with the cause and the remedy."""
