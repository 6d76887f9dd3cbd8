"""Xinference's routes, which launch and terminate base models."""
