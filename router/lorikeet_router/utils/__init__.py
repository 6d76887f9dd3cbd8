"""Small building blocks that know nothing of models or requests."""
