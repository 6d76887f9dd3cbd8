"""What a model is: families, the spec that a config gives, packed weights, and the forward pass."""
