"""The error that ends a benchmark with a message."""


class BenchmarkError(Exception):
    """The run cannot give a valid figure."""
