"""Structured output: formats, and tool calls."""
