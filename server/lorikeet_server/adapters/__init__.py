"""Turns an adapter's files into low-rank updates, or refuses it if it can't be applied exactly."""
