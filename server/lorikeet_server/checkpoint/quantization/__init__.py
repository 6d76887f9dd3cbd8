"""Quantisation formats: the configs of quantised checkpoints, and a reader for each format."""
