"""Which sequence holds which KV blocks and slots of recurrent state, and the prefix cache in both."""
