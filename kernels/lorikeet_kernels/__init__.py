"""The ops that a forward pass is written in, and the back ends that run them."""
