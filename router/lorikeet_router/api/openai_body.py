"""What the bodies of OpenAI's two routes share, with the extra fields of LoRAX, TGI and vLLM."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from lorikeet_router.api.blend import AdapterFields
from lorikeet_router.api.fields import (
    BASE_MODEL,
    MAX_UINT32,
    AdapterId,
    Fields,
    Positive,
    random_seed,
)
from lorikeet_router.api.foreign import refuse_foreign
from lorikeet_router.api.stray import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.config import RouterConfig
from lorikeet_router.jobs import Sampling
from lorikeet_router.request import AdapterName, BlendName, Chat, Request

_PLACEHOLDER_MODELS = ("tgi", "dummy")  # what TGI's and the hub's clients send when they have no name


def names_the_base(model: str, config: RouterConfig) -> bool:
    return model in ("", BASE_MODEL, config.model_id, *config.served_names, *_PLACEHOLDER_MODELS)


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(AdapterFields):
    model: AdapterId = ""
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    top_k: Annotated[int, Field(ge=-1, le=MAX_UINT32)] = 0  # vLLM spells "off" as -1 or 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None  # OpenAI's is signed
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    @abstractmethod
    def characters(self) -> int:
        """How much text was sent."""

    @abstractmethod
    def requests(self, config: RouterConfig) -> list[Request]:
        """One for each choice."""

    def _refuse_ignored(self, place: str, implied: Mapping[str, object]) -> None:
        shared = {"do_sample": self.temperature > 0, "include_stop_str_in_output": False}
        refuse_foreign(self.unknown, {**vars(self), **shared, **implied})
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), place)

    def _request(self, config: RouterConfig, prompt: str | tuple[int, ...] | Chat, top_n: int) -> Request:
        return Request(
            prompt=prompt,
            adapter=self._adapter(config),
            sampling=self._sampling(top_n),
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            stop=tuple(self.stop),
        )

    def _adapter(self, config: RouterConfig) -> AdapterName | BlendName | None:
        if self.model in (BASE_MODEL, config.model_id) and self.model not in config.served_names:
            adapter_id = None
        elif names_the_base(self.model, config):
            adapter_id = ""
        else:  # SGLang's clients write "base:adapter"
            adapter_id = self.model.removeprefix(f"{config.model_id}:") or self.model
        return self._adapter_or_blend(adapter_id, config.default_adapter)

    def _sampling(self, top_n: int) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=random_seed() if self.seed is None else self.seed % 2**64,
            top_n=top_n,
        )
