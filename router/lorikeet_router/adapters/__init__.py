"""From the name in a request to a checked folder on disk."""
