"""`lorikeet inspect --verify`: our answers with an adapter, beside PEFT's."""
