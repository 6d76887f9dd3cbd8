"""Lorikeet serves one base model with a different LoRA adapter on every request."""
