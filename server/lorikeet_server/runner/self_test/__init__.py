"""Compares the fast back end with the reference ops at start-up, on the real device and the model's shapes.

Each op gets the same random rows on both back ends, so that a mismatch names one op. The fast back end runs
the model's own matrices, and attention writes to the real KV cache. The reference runs on the host, and
computes only a sample of each projection's outputs.
"""
