"""Tool calls: how a model is told of tools, held to their schemas, and understood."""
