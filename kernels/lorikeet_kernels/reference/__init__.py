"""The reference back end, in plain PyTorch. It is slow and obvious, and each fast op is tested against it.

Weights and the KV cache are stored in the model's type. All arithmetic is float32.
"""

from lorikeet_kernels.reference.backend import ReferenceBackend
from lorikeet_kernels.reference.rowwise import activate, angles_of
from lorikeet_kernels.reference.sampler import SCORE_LIMIT, saturated

__all__ = ["SCORE_LIMIT", "ReferenceBackend", "activate", "angles_of", "saturated"]
