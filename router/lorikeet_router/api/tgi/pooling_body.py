"""The bodies of the routes that embed and classify."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from lorikeet_router.adapters.model_names import adapter_id_in
from lorikeet_router.api.fields.adapter import AdapterChoice
from lorikeet_router.api.fields.base import AdapterId, Fields, Positive, Text
from lorikeet_router.api.fields.misplaced import refuse_stray_adapter, refuse_stray_parameter
from lorikeet_router.api.fields.prompts import Prompts
from lorikeet_router.api.fields.unsupported import refuse_foreign
from lorikeet_router.api.tgi.body import NativeAdapterId, Truncate, refuse_ignored
from lorikeet_router.config import RouterConfig
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.pipeline.request import PoolRequest

_IMPLIED: dict[str, object] = {"add_special_tokens": True, "apply_chat_template": False}


def _only_false(stream: bool) -> bool:
    if stream:
        raise ValueError("must be false: this route has no stream")
    return stream


NoStream = Annotated[  # `Literal[False]` would take 0 too
    bool,
    AfterValidator(_only_false),
    WithJsonSchema({"type": "boolean", "const": False, "description": "LoRAX's client sends it."}),
]


class EmbeddingOptions(AdapterChoice):
    truncate: Truncate = None
    pooling: Literal["last", "mean"] = Field(
        "last", description="The last token's final hidden state, or the mean of all tokens'."
    )
    normalize: bool = Field(True, description="Scale the vector to length 1.")
    dimensions: Positive | None = Field(
        None, description="Keep only this many of the vector's first numbers, before it is scaled."
    )


class EmbedParameters(EmbeddingOptions):
    adapter_id: NativeAdapterId = ""


class EmbedBody(Fields):
    inputs: Text = Field(description="The text to embed.")
    parameters: EmbedParameters = EmbedParameters.model_validate({})
    stream: NoStream = False

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        refuse_ignored(self, self.parameters, _IMPLIED)
        return self

    def request(self, config: RouterConfig) -> PoolRequest:
        given = self.parameters
        adapter = given.native_adapter(given.adapter_id, config.default_adapter)
        return PoolRequest((self.inputs,), given.pooling, adapter, given.truncate)


class LoraxAdapter(AdapterChoice):
    adapter_id: NativeAdapterId = ""

    @model_validator(mode="after")
    def _refuse_other_fields(self) -> Self:
        for name in self.unknown:
            raise ValueError(f"only names the adapter; send {name[:40]!r} beside `input`")
        return self


class EmbeddingsBody(EmbeddingOptions):
    input: Prompts = Field(description="A text, a list of token ids, or a list of either.")
    model: AdapterId = Field("", description="The adapter, or the base model's name.")
    encoding_format: Literal["float", "base64"] = Field(
        "float", description="`base64` holds little-endian float32."
    )
    parameters: LoraxAdapter | None = Field(None, description="LoRAX's way to name the adapter.")

    @model_validator(mode="before")
    @classmethod
    def _lift_parameters(cls, body: object) -> object:
        """LoRAX's fields count as if they stood beside `input`."""
        if not (isinstance(body, dict) and isinstance(body.get("parameters"), dict)):
            return body
        lifted = dict(body)
        for name in AdapterChoice.model_fields:
            if (value := body["parameters"].get(name)) in (None, ""):
                continue
            # The bearer stands in for `api_token`, and yields to one in the body.
            if name != "api_token" and body.get(name) not in (None, value):
                raise InvalidRequestError(f"`{name}` and `parameters.{name}` differ; keep one")
            lifted[name] = value
        return lifted

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        refuse_foreign(self.unknown, vars(self) | _IMPLIED)
        refuse_stray_adapter(self.unknown, "name the adapter in `model`")
        refuse_stray_parameter(self.unknown, vars(self), "beside `input`")
        return self

    def request(self, config: RouterConfig) -> PoolRequest:
        adapter_id = adapter_id_in(self.model, config)
        if self.parameters is None or not (lorax_id := self.parameters.adapter_id):
            adapter = self._adapter_or_blend(adapter_id, config.default_adapter)
        elif adapter_id and adapter_id != lorax_id:
            raise InvalidRequestError("`model` and `parameters.adapter_id` name different adapters; keep one")
        else:
            adapter = self.native_adapter(lorax_id, config.default_adapter)
        return PoolRequest(tuple(self.input), self.pooling, adapter, self.truncate)


class ClassifyParameters(AdapterChoice):
    adapter_id: NativeAdapterId = ""
    truncate: Truncate = None
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(
        None, description="From logits to scores. By default softmax, or sigmoid if there is one label."
    )
    top_k: Positive | None = Field(None, description="Give only this many labels. By default, all.")


class _ClassifyFields(Fields):
    parameters: ClassifyParameters = ClassifyParameters.model_validate({})
    stream: NoStream = False

    @model_validator(mode="after")
    def _refuse_ignored_fields(self) -> Self:
        refuse_ignored(self, self.parameters, _IMPLIED)
        return self

    def request(self, texts: list[str], config: RouterConfig) -> PoolRequest:
        given = self.parameters
        adapter = given.native_adapter(given.adapter_id, config.default_adapter)
        return PoolRequest(tuple(texts), "classify", adapter, given.truncate)


class ClassifyBody(_ClassifyFields):
    inputs: Text = Field(description="The text to classify.")


class ClassifyBatchBody(_ClassifyFields):
    inputs: list[Text] = Field(min_length=1, fail_fast=True, description="The texts to classify.")
