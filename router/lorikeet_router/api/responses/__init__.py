"""OpenAI's Responses API, translated to chat completions. Its errors are those of the OpenAI dialect."""
