"""Files of models and adapters: in folders, on the hub and in S3, and their copies on disk."""
