"""With this folder and the checkout on PYTHONPATH, a shard's process gets the tests' faster interpreter."""

import os

if os.environ.get("TRITON_INTERPRET") == "1":
    import tests.support.fast_interpreter  # noqa: F401
