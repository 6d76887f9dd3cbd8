"""Finds the linear modules that a checkpoint has quantised, and checks their tensors."""

from collections.abc import Mapping

from lorikeet_server.checkpoint.pickle_file import PickleFile
from lorikeet_server.checkpoint.quantization.bitsandbytes import STATES, Bitsandbytes
from lorikeet_server.checkpoint.quantization.fp8 import Scaled
from lorikeet_server.checkpoint.quantization.module import FLOATS, StoredModule, StoredWeight
from lorikeet_server.checkpoint.quantization.packed_integers import Awq, Gptq, PackQuantized
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.model.spec import ModelSpec
from lorikeet_server.model.weight_names import WeightNames

# For engines that round activations and the KV cache to 8 bits. Leaving those unrounded only loses less.
_ACTIVATION_TENSORS = {
    *(f"{each}_{kind}" for each in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
    *("act_scale", "activation_scale", "input_scale_ub", "kv_scale", "prob_scale"),
}


def find_quantized(
    files: Mapping[str, SafetensorsFile | PickleFile], spec: ModelSpec, naming: WeightNames
) -> tuple[dict[str, StoredWeight], set[str]]:
    """A reader for each weight, by its ordinary name, and the tensors that are thus accounted for."""
    if spec.scheme is None:
        return {}, set()
    # Also GPT-2's are quantised as [out_features, in_features].
    shapes = {
        naming.in_block(layer, module): (spec.fused_shape(linear.parts), linear.parts[0])
        for layer in range(spec.layers)
        for module, linear in naming.linears.items()
    }
    shapes[naming.after_blocks(spec.layers, naming.head)] = (spec.vocab_size, spec.hidden_size), "head"
    weights, used = {}, {name for name in files if name.rpartition(".")[2] in _ACTIVATION_TENSORS}
    for name, (shape, part) in shapes.items():
        module = StoredModule(files, spec.scheme, name, *shape, used)
        if weight := _reader(module):
            weights[f"{name}.weight"] = weight
            # AutoGPTQ gave every module a bias, of zeros where the model has none.
            if part not in spec.biased_parts and module.has("bias") and not module.read("bias").any():
                used.add(f"{name}.bias")
    return weights, used


def _reader(module: StoredModule) -> StoredWeight | None:
    """None if it was left unquantised."""
    method = module.scheme.method
    if method in ("gptq", "awq") and module.has("qweight"):
        return Gptq(module) if method == "gptq" else Awq(module)
    if method == "compressed-tensors" and module.has("weight_packed"):
        return PackQuantized(module)
    if method == "bitsandbytes" and any(map(module.has, STATES)):
        return Bitsandbytes(module)
    if not module.has("weight") or module.describe("weight").dtype in FLOATS:
        return None
    return Scaled(module)
