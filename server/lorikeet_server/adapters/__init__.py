"""From an adapter's files to low-rank terms, or to the reason why it can't be applied exactly."""
