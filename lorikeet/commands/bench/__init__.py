"""`lorikeet bench`: a load client for any OpenAI-compatible server. Start at `command`."""
