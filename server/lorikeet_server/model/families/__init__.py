"""The model families, by `model_type`. Each module has its own table of them."""

from lorikeet_server.model.families import experts, gemma, gpt2, gpt_oss, llama, near_llama, phi
from lorikeet_server.model.family import Family

FAMILIES: dict[str, Family] = {
    **phi.FAMILIES,
    **llama.FAMILIES,
    **near_llama.FAMILIES,
    **gemma.FAMILIES,
    **gpt2.FAMILIES,
    **experts.FAMILIES,
    **gpt_oss.FAMILIES,
}
