"""The request handling that all dialects share, from admission to the last token."""
