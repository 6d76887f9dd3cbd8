"""The dense Phi models. Those before Phi-3 take after GPT-2."""

from dataclasses import replace

from lorikeet_server.model import weight_names as names
from lorikeet_server.model.families.gpt2 import GPT_2_LIKE, GPT_2_LINEARS, GPT_2_SPELLINGS
from lorikeet_server.model.family import GROUPED, Family, sizes

_PHI = Family(
    names.PHI,
    sizes(51200, 2048, 8192, 24, 32, 2048)
    | GROUPED
    | GPT_2_LIKE
    | {"partial_rotary_factor": 0.5, "qk_layernorm": False},
    spellings={"rms_norm_eps": ("layer_norm_eps",)},
    adapter_names=(),
    norms=("attention",),
    parallel=True,
    gated_mlp=False,
    biased=(*GPT_2_LINEARS, "head"),
    layer_norm=True,
)
_OLD_PHI = replace(
    _PHI,
    defaults=sizes(50304, 1024, None, 20, 16, 2048)
    | GPT_2_LIKE
    | {"num_key_value_heads": None, "rotary_dim": 32},
    spellings=GPT_2_SPELLINGS | {"num_key_value_heads": ("n_head_kv",)},
)

FAMILIES = {
    "phi3": Family(
        (names.PHI_3,),
        sizes(32064, 3072, 8192, 32, 32, 4096)
        | GROUPED
        | {
            "rms_norm_eps": 1e-5,
            "pad_token_id": 32000,
            "sliding_window": None,
            "partial_rotary_factor": None,
            "original_max_position_embeddings": 4096,
        },
    ),
    "phi": _PHI,
    "phi-msft": _OLD_PHI,
    "mixformer-sequential": _OLD_PHI,
}
