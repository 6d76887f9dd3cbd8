"""Reads the files of models and adapters: JSON configs, safetensors and PyTorch pickles."""
