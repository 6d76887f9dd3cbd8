"""The shard: checkpoints, the model, adapter weights, the KV cache and sampling. It knows no text."""
