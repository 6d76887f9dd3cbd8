"""The values of --quantize: ours, and what becomes of LoRAX's and TGI's."""

from lorikeet_router.config.flag import Kind

# Each rounds an ordinary checkpoint as it loads, and so does ours with as many bits.
REPLACED = {
    **dict.fromkeys(("bitsandbytes", "eetq", "fp8"), "int8"),
    **dict.fromkeys(("bitsandbytes-nf4", "bitsandbytes-fp4", "hqq-4bit"), "int4"),
}
_FORMATS = ("gptq", "awq", "compressed-tensors")  # the shard checks that the checkpoint has it
_REFUSED = {
    "exl2": "EXL2 checkpoints can't be read; use a GPTQ or AWQ one, or the original with int4",
    "marlin": "checkpoints in Marlin's layout can't be read; use a GPTQ or AWQ one, which needs no flag",
    "fp8-kv": "the KV cache has the model's --dtype; use int8 for the weights alone",
    **dict.fromkeys(("hqq-3bit", "hqq-2bit"), "no weights have fewer than 4 bits; use int4"),
}


def _parse(text: str) -> str | None:
    if text in _REFUSED:
        raise ValueError(f"{text} is refused: {_REFUSED[text]}")
    if text not in ("", "int8", "int4", *_FORMATS, *REPLACED):
        raise ValueError(f"{text!r} is not one of int8, int4; a checkpoint that is quantised needs no flag")
    return text or None


QUANTIZE = Kind("int8|int4", _parse)
