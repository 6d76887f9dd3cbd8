"""The Triton kernels, each with the function that launches it.

A model's shapes are compile-time constants, and a batch's are data. So a kernel compiles during the warm-up
and never again, and a CUDA graph that holds it serves any step.
"""
