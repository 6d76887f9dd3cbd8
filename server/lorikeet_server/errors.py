"""The error by which the shard refuses an input."""


class RefusalError(Exception):
    """A model, an adapter or a setting can't be served. The message names the cause and the remedy."""
