"""`make gpu-check`: parity and speed on a GPU, from a plain checkout."""
