"""What a shard does before it serves: choose the hardware, plan the memory, and load the model."""
