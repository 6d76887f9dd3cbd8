"""The OpenAPI document, made from the types that the routes read and write, and its page."""
