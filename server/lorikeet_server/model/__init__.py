"""From a checkpoint's files to a forward pass."""
