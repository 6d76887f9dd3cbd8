"""The path of a request behind every dialect, from its admission to its last token."""
