"""The shard's one expected failure."""


class RefusalError(Exception):
    """A model, an adapter or a setting can't be served. The message names the cause and the remedy."""
