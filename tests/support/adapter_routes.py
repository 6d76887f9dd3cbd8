"""Calls of the routes that load, unload, list and use adapters."""

OWNER = {"authorization": "Bearer owner"}


def generate(client, headers=None, **parameters):
    body = {"inputs": "hi", "parameters": {"max_new_tokens": 2} | parameters}
    return client.post("/generate", json=body, headers=headers)


def weights(engine):
    """Of the last job's adapter."""
    ref = engine.jobs[-1].adapter
    return ref and (ref.folder / "adapter_model.safetensors").read_bytes()


def load(client, name, path, headers=None, **fields):
    body = {"lora_name": name, "lora_path": str(path)} | fields
    return client.post("/v1/load_lora_adapter", json=body, headers=headers)


def unload(client, name, headers=None):
    return client.post("/v1/unload_lora_adapter", json={"lora_name": name}, headers=headers)


def listed(client, headers=None):
    return {card["id"]: card for card in client.get("/adapters", headers=headers).json()["adapters"]}
