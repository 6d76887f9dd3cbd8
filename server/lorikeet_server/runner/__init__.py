"""Runs the steps that the router plans: the forward pass, sampling, scoring and pooling."""
