"""The routes that only vLLM has: its tokenizer routes, and those that training loops call."""
