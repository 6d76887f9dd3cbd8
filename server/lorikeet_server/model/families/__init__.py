"""The model families, by `model_type`. Each module has its own table of them."""

from lorikeet_server.model.families import (
    experts,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    lfm,
    llama,
    near_llama,
    phi,
    qwen3_5,
)
from lorikeet_server.model.family import Family

FAMILIES: dict[str, Family] = {
    **phi.FAMILIES,
    **llama.FAMILIES,
    **near_llama.FAMILIES,
    **gemma.FAMILIES,
    **gemma4.FAMILIES,
    **gpt2.FAMILIES,
    **experts.FAMILIES,
    **gpt_oss.FAMILIES,
    **lfm.FAMILIES,
    **qwen3_5.FAMILIES,
}
