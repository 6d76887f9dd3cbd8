"""The back end for NVIDIA GPUs: cuBLAS for the base products, and Triton for the rest."""
