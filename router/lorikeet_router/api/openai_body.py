"""What the bodies of OpenAI's two routes share, with the extra fields of LoRAX, TGI and vLLM."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated

from pydantic import Field

from lorikeet_router.api.fields import (
    BASE_MODEL_IDS,
    MAX_UINT32,
    AdapterId,
    Fields,
    GenerationFields,
    Positive,
    random_seed,
)
from lorikeet_router.api.foreign import refuse_foreign
from lorikeet_router.api.stray import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.config import RouterConfig
from lorikeet_router.jobs import Sampling
from lorikeet_router.request import AdapterName, Chat, Request

_PLACEHOLDER_MODELS = ("tgi", "dummy")  # what TGI's and the hub's clients send when they have no name


class StreamOptions(Fields):
    include_usage: bool = False


class OpenAiBody(GenerationFields):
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
            adapter=None if self.model in config.served_names else self._adapter(config.model_id),
            sampling=self._sampling(top_n),
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            stop=tuple(self.stop),
        )

    def _adapter(self, model_id: str) -> AdapterName | None:
        if self.model in (model_id, *BASE_MODEL_IDS, *_PLACEHOLDER_MODELS):
            return None
        # SGLang's clients write "base:adapter".
        return self.adapter_name(self.model.removeprefix(f"{model_id}:") or self.model)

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
