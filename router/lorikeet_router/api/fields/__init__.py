"""Request fields that several dialects share, and their validation."""
