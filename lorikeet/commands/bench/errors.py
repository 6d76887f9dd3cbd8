"""A measurement's one expected failure."""


class BenchmarkError(Exception):
    """The run cannot give a valid figure."""
