"""Lorikeet and transformers with PEFT, side by side. Start at `compare`."""
