"""Turns the adapter id in a request into validated files on disk.

`registry` is the entry point: it owns names, loads, pins, usage and listings. It asks `resolver` for an id's
current version, and the resolver gets the files from the `storage` package.
"""
