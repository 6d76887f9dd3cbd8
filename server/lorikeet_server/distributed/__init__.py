"""Tensor parallelism: which slice of the model each rank holds, and the collectives between ranks."""
