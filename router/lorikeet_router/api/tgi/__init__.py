"""The dialect of TGI and LoRAX: generate, tokenize, embed and classify."""
