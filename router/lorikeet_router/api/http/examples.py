"""Parts of the OpenAPI document's examples. `make demo` has every adapter in those but `sentiment`."""

PROMPT = "The sky is"
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
