"""Checkpoints that come quantised: what their configs say, and a reader for each way to store a weight."""
