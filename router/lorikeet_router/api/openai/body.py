"""What the bodies of OpenAI's two routes share, with the extra fields of LoRAX, TGI and vLLM."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.fields.adapter import AdapterFields
from lorikeet_router.api.fields.base import MAX_UINT32, AdapterId, Fields, Positive, fits_float32, random_seed
from lorikeet_router.api.fields.formats import FormatFields
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.config import RouterConfig
from lorikeet_router.engine.interface import SamplingParams
from lorikeet_router.pipeline.request import Chat, Request

MOST_CHOICES = 128
_MOST_BIASES = 1024

LogitBias = Annotated[
    dict[
        Annotated[str, Field(pattern="^(0|[1-9][0-9]{0,8})$")],
        Annotated[float, Field(ge=-100, le=100)],
    ],
    Field(max_length=_MOST_BIASES),
    BeforeValidator(lambda value: {} if value == [] else value),  # TGI's is a list, which it ignores
]


class StreamOptions(Fields):
    include_usage: bool = Field(False, description="Add a last chunk with `usage` and no choices.")
    continuous_usage_stats: bool = Field(False, description="Each chunk has its choice's `usage` so far.")


class OpenAiBody(AdapterFields, FormatFields):
    model: AdapterId = Field("", description="The adapter's id. By default the base model.")
    max_tokens: int | None = Field(None, ge=1, le=MAX_UINT32, description="By default all that fit.")
    max_completion_tokens: Positive | None = Field(None, description="The newer name of `max_tokens`.")
    n: int = Field(1, ge=1, le=MOST_CHOICES, description="How many answers each prompt gets.")
    top_k: int = Field(0, ge=-1, le=MAX_UINT32, description="Draw from the K likeliest. 0 and -1 are off.")
    typical_p: Annotated[float, Field(gt=0, le=1), AfterValidator(fits_float32)] = Field(
        1.0, description="Draw from the most typical tokens that have this share of the probability."
    )
    logit_bias: LogitBias = Field({}, description="What is added to the logits of these token ids.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="The same seed draws the same tokens.")
    return_token_ids: bool = Field(False, description="Add `token_ids` and `prompt_token_ids` to choices.")
    stream: bool = Field(False, description="Send one chunk for each token, as server-sent events.")
    stream_options: StreamOptions = StreamOptions.model_validate({})

    @property
    @abstractmethod
    def characters(self) -> int:
        """How much text was sent."""

    @property
    def samples(self) -> int:
        """How many answers are generated for each prompt. The likeliest `n` of them become choices."""
        return self.n

    @abstractmethod
    def requests(self, config: RouterConfig) -> list[Request]:
        """`samples` for the first prompt, then as many for the next."""

    def _refuse_ignored(self, place: str, implied: Mapping[str, object]) -> None:
        shared = {"do_sample": self.temperature > 0, "include_stop_str_in_output": False}
        refuse_foreign(self.unknown, {**vars(self), **shared, **implied})
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), place)

    def _request(self, config: RouterConfig, prompt: str | tuple[int, ...] | Chat, top_n: int) -> Request:
        return Request(
            prompt=prompt,
            adapter=self._adapter_or_blend(adapter_id_in(self.model, config), config.default_adapter),
            sampling=self._sampling(top_n),
            max_new_tokens=self.max_completion_tokens or self.max_tokens,
            ignore_eos=self.ignore_eos or self.ignore_eos_token,
            stop=tuple(self.stop),
            grammar=self.answer_format(),
        )

    def _repeated(self, request: Request) -> list[Request]:
        """The first is what `n` = 1 gives. Counting up instead would make seeds 1 and 2 share answers."""
        requests = [request]
        for number in range(1, self.samples):
            digest = hashlib.blake2b(b"%d %d" % (request.sampling.seed, number), digest_size=8).digest()
            sampling = replace(request.sampling, seed=int.from_bytes(digest))
            requests.append(replace(request, sampling=sampling))
        return requests

    def _sampling(self, top_n: int) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_k=max(self.top_k, 0),
            top_p=self.top_p,
            typical_p=self.typical_p,
            logit_bias=tuple((int(token), bias) for token, bias in self.logit_bias.items()),
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            seed=random_seed() if self.seed is None else self.seed % 2**64,
            top_n=top_n,
        )
