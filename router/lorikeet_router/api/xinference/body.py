"""The body of Xinference's launch, and the flags that it stands for."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lorikeet_router.api.fields.base import AdapterId, Fields, Positive
from lorikeet_router.api.xinference.catalogue import repository
from lorikeet_router.errors import InvalidRequestError

_Name = Annotated[AdapterId, Field(min_length=1)]

_ONE_MACHINE = "a model runs once, on this machine"
_NO_CODE = "a launch can't change the server's packages or variables"
# For each field of Xinference's that has no counterpart: the values that change nothing, and the reason.
_UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "replica": ((1,), _ONE_MACHINE),
    "n_worker": ((1,), _ONE_MACHINE),
    "worker_ip": (("",), _ONE_MACHINE),
    "replica_config": (([],), _ONE_MACHINE),
    "gpu_idx": ((0, [0], []), "every model uses the first visible GPUs"),
    "request_limits": ((), "all models share --max-concurrent-requests, and `max_batch_size` limits one"),
    "enable_thinking": ((True,), "send `enable_thinking` with each chat"),
    "enable_virtual_env": ((False,), _NO_CODE),
    "virtual_env_packages": (([],), _NO_CODE),
    "virtual_env_find_links": (([],), _NO_CODE),
    "envs": (({},), _NO_CODE),
    "download_hub": (("huggingface",), "models come from the Hugging Face hub, or from `model_path`"),
}
_BITS = {"4-bit": "int4", "8-bit": "int8"}


class Lora(Fields):
    lora_name: _Name
    local_path: _Name


class PeftConfig(Fields):
    lora_list: list[Lora] = Field([], max_length=1024)


class LaunchBody(Fields):
    """Any other field is a flag of the model's, as in `max_total_tokens` or vLLM's `max_model_len`."""

    model_name: _Name = Field(description="A hub id, or one of Xinference's names.")
    model_uid: _Name | None = Field(None, description="What requests will call it. By default its name.")
    model_path: _Name | None = Field(None, description="A folder on the server, to use instead of the hub.")
    model_type: str = Field("LLM", description="It must be LLM.")
    model_engine: str = Field("", description="Any value means Lorikeet's own.")
    model_size_in_billions: str | float | None = Field(None, description="For one of Xinference's names.")
    model_format: str = Field("pytorch", description="Another needs a hub id or a folder that has it.")
    quantization: str = Field("none", description="As --quantize. `4-bit` and `8-bit` work too.")
    n_gpu: Positive | str = Field("auto", description="The number of shards. With null, the CPU is used.")
    peft_model_config: PeftConfig = PeftConfig.model_validate({})

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        if self.model_type.upper() != "LLM":
            raise InvalidRequestError("`model_type` must be LLM; such a model gives embeddings too")
        for name, (idle, reason) in _UNSUPPORTED.items():
            if name in self.unknown and self.unknown[name] not in idle:
                raise InvalidRequestError(f"`{name}` is not supported: {reason}")
        return self

    def chosen_flags(self, uid: str) -> dict[str, object]:
        """The flags that only these fields can set."""
        loras = [{"name": one.lora_name, "path": one.local_path} for one in self.peft_model_config.lora_list]
        return {"model_id": self._model_id(), "served_model_name": uid, "lora_modules": loras}

    def sent_flags(self, on_cpu: bool) -> dict[str, object]:
        flags: dict[str, object] = {"device": "cpu"} if on_cpu else {}
        if self.n_gpu != "auto":
            flags["num_shard"] = self.n_gpu
        # With another format, it only says which of the published checkpoints is meant.
        if self.model_format == "pytorch" and (kind := self.quantization.lower()) not in ("none", ""):
            flags["quantization"] = _BITS.get(kind, kind)
        return flags | {name: value for name, value in self.unknown.items() if name not in _UNSUPPORTED}

    def _model_id(self) -> str:
        if self.model_path or "/" in self.model_name:
            return self.model_path or self.model_name
        if self.model_format != "pytorch":
            raise InvalidRequestError(
                f"for the format {self.model_format[:40]!r}, give `model_name` the checkpoint's hub id; "
                "or use the format pytorch, with `quantization` 4-bit or 8-bit"
            )
        return repository(self.model_name, self.model_size_in_billions)
