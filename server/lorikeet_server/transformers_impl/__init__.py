"""The shard of `--model-impl transformers`: transformers runs the model, and PEFT applies the adapters.

Nothing else in the shard imports those two libraries.
"""

import os

# Both are read on import. Without them, a checkpoint could have kernels fetched from the hub and run.
os.environ |= {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
