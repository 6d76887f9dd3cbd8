"""The Triton kernels, each with the function that launches it.

Widths are arguments, of which Triton compiles in only the alignment, so few variants serve every model. What
a batch holds is data. So a kernel compiles during the warm-up and never again, and a CUDA graph that holds it
serves any step.
"""
