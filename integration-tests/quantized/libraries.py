"""Checkpoints that each format's own library writes, and the weights that the same library reads from them.

Each function takes an ordinary checkpoint and a new folder, and returns the weights by their ordinary names.
"""

import importlib
import sys
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.pytorch_utils import Conv1D

from tests.support.tiny_models import edit_json, load


def gptq(base, folder, bits=4, group_size=32, sym=False, desc_act=False, head=False):
    """AutoGPTQ's grids and packing, without the part that needs sample inputs."""
    packed_class = _inside("auto_gptq", "nn_modules.qlinear.qlinear_cuda").QuantLinear

    def convert(linear, weight):
        columns, inputs = weight.shape
        size = inputs if group_size == -1 else group_size
        # Modules that share their inputs get the same order.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        group_of = ((order if desc_act else torch.arange(inputs)) // size).int()
        scales, zeros = _round(weight, group_of, bits, sym)
        packed = packed_class(bits, group_size, inputs, columns, bias=True, weight_dtype=torch.float32)
        packed.pack(linear, scales, zeros, group_of)
        packed.autogptq_cuda_available, tensors = False, packed.state_dict()
        packed.bias = None
        return tensors | {"scales": packed.scales.half()}, packed(torch.eye(inputs)).T

    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return _write(base, folder, convert, config | {"quant_method": "gptq"}, head)


def awq(base, folder, group_size=32):
    packed_class = _inside("awq", "modules.linear.gemm").WQLinear_GEMM
    dequantize = _inside("awq", "utils.packing_utils").dequantize_gemm

    def convert(linear, weight):
        scales, zeros = _round(weight, torch.arange(weight.shape[1]) // group_size, 4, sym=False)
        packed = packed_class.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
        restored = dequantize(packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size)
        return packed.state_dict(), restored.T

    config = {"bits": 4, "group_size": group_size, "zero_point": True, "version": "GEMM"}
    return _write(base, folder, convert, config | {"quant_method": "awq"})


def fp8(base, folder, block=(32, 64)):
    config = FineGrainedFP8Config(weight_block_size=block)
    operation = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def convert(linear, weight):
        tensors = operation.convert({"linear.weight": weight})
        return linear.state_dict() | {name.split(".")[1]: each for name, each in tensors.items()}, None

    _write(base, folder, convert, config.to_dict())
    return _weights_of(load(folder))  # without a GPU, transformers dequantises it


def bitsandbytes(base, folder, kind="nf4", double=False, storage="uint8"):
    from bitsandbytes.functional import dequantize_4bit

    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=double,
        bnb_4bit_quant_storage=storage,
    )
    AutoModelForCausalLM.from_pretrained(base, quantization_config=config).save_pretrained(folder)
    return {
        name: dequantize_4bit(weight.data, weight.quant_state).float()
        for name, weight in AutoModelForCausalLM.from_pretrained(folder).named_parameters()
        if hasattr(weight, "quant_state")
    }


def compressed_tensors(base, folder, preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    model = load(base)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        shape = module.weight_scale.shape
        rows, groups = (*shape, 1)[:2]
        tiles = module.weight.data.view(rows, module.out_features // rows, groups, -1)
        scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments)
        module.weight_scale.data = scales.half().float().view(shape)  # as a 16-bit model has them
        module.weight_zero_point.data = zeros.view(shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return _weights_of(model)


def _inside(package, module):
    """Leaves the package's own __init__ unrun, since that needs an older transformers."""
    sys.modules.setdefault(package, module_from_spec(find_spec(package)))
    return importlib.import_module(f"{package}.{module}")


def _round(weight, group_of, bits, sym):
    """In place. Returns the scales and zero points, as [out_features, groups]."""
    library, grids = _inside("auto_gptq", "quantization.quantizer"), []
    for group in group_of.unique():
        quantizer, members = library.Quantizer(), group_of == group
        quantizer.configure(bits, perchannel=True, sym=sym)
        quantizer.find_params(weight[:, members], weight=True)
        quantizer.scale = quantizer.scale.half().float()
        weight[:, members] = quantizer.quantize(weight[:, members])
        grids.append((quantizer.scale, quantizer.zero))
    return [torch.cat(each, dim=1) for each in zip(*grids, strict=True)]


def _linears(model):
    """With each weight as [out_features, in_features]."""
    for name, module in model.named_modules():
        if isinstance(module, (torch.nn.Linear, Conv1D)):
            yield name, module, module.weight.data.T if isinstance(module, Conv1D) else module.weight.data


def _weights_of(model):
    return {f"{name}.weight": weight for name, _, weight in _linears(model) if name != "lm_head"}


def _write(base, folder, convert, config, head=False):
    model, weights = load(base), {}
    tensors = model.state_dict()
    for name, module, weight in _linears(model):
        if head or name != "lm_head":
            del tensors[f"{name}.weight"]
            stored, weights[f"{name}.weight"] = convert(module, weight)
            tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=config)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return weights
