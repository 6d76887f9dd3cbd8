"""Structured output: a grammar becomes the masks of the tokens that may come next."""
