"""The request fields that select an adapter, or a blend of several with LoRAX's `merged_adapters`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lorikeet_router.adapters.ids import BASE_MODEL, AdapterName, BlendName
from lorikeet_router.api.fields.base import BASE_MODEL_IDS, AdapterId, Fields, GenerationFields
from lorikeet_router.auth.keys import Caller
from lorikeet_router.errors import InvalidRequestError
from lorikeet_router.storage.files import AdapterSource

MOST_IDS = 32
_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class MergedAdapters(Fields):
    """A blend of adapters, with a weight for each id. Strategies that prune need a `density`."""

    ids: Annotated[list[AdapterId], Field(min_length=1, max_length=MOST_IDS)]
    weights: Annotated[list[float], Field(max_length=MOST_IDS)]
    merge_strategy: Annotated[Literal["linear", "ties", "dare_linear", "dare_ties", "cat"], _ANY_CASE] = (
        "linear"
    )
    density: Annotated[float, Field(ge=0, le=1)] | None = None
    majority_sign_method: Annotated[Literal["total", "frequency"], _ANY_CASE] = "total"

    @property
    def prunes(self) -> bool:
        return self.merge_strategy not in ("linear", "cat")

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.unknown:
            raise ValueError(
                f"has no field {name[:40]!r}; its fields are {', '.join(type(self).model_fields)}"
            )
        if len(self.weights) != len(self.ids):
            raise ValueError(
                f"has {len(self.ids)} `ids` and {len(self.weights)} `weights`; give one for each"
            )
        if any(adapter_id in BASE_MODEL_IDS for adapter_id in self.ids):
            raise ValueError("names the base model in `ids`; leave it out, as it is under every blend")
        if self.prunes and self.density is None:  # LoRAX takes 0, and so answers with the base model
            raise ValueError(f"needs a `density` for {self.merge_strategy}: the share of weights to keep")
        return self


class AdapterSelection(Fields):
    """The fields that select an adapter in every dialect. Each dialect adds its own field for the id."""

    adapter_source: AdapterSource | None = Field(None, description="By default the roots, then the hub.")
    api_token: str = Field("", repr=False, description="For a private adapter on the hub.")
    merged_adapters: MergedAdapters | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_predibase(cls, body: object) -> object:
        if isinstance(body, dict) and body.get("adapter_source") == "pbase":
            raise InvalidRequestError("`adapter_source` 'pbase' is not supported; use 'hub', 's3' or 'local'")
        return body

    def adapter_name(self, adapter_id: str) -> AdapterName:
        return AdapterName(adapter_id, self.adapter_source, self.api_token.strip() or None)

    def native_adapter(self, adapter_id: str, default: str | None) -> AdapterName | BlendName | None:
        return self._adapter_or_blend(None if adapter_id == BASE_MODEL else adapter_id, default)

    def _adapter_or_blend(
        self, adapter_id: str | None, default: str | None
    ) -> AdapterName | BlendName | None:
        """Return what the request selects, or None for the base model.

        `adapter_id` is None if the request asks for the base model, and empty if it names nothing.
        """
        if (merged := self.merged_adapters) is None:
            chosen = default if adapter_id == "" else adapter_id
            return self.adapter_name(chosen) if chosen else None
        if adapter_id:
            raise InvalidRequestError(
                f"the request names both the adapter {adapter_id[:100]!r} and `merged_adapters`; keep one"
            )
        # What a strategy doesn't read is left at its default, so that equal blends share their weights.
        return BlendName(
            members=tuple(map(self.adapter_name, merged.ids)),
            weights=tuple(map(float, merged.weights)),
            strategy=merged.merge_strategy,
            density=float(merged.density or 0) if merged.prunes else 0.0,
            sign_method=merged.majority_sign_method if merged.merge_strategy.endswith("ties") else "total",
        )


class AdapterFields(AdapterSelection, GenerationFields):
    """The fields that the generating routes of every dialect share."""


def adopt_bearer(body: dict[str, Any], caller: Caller) -> None:
    """Fill in a missing `api_token` from a bearer token that isn't one of our keys, as LoRAX does."""
    if not caller.hub_token:
        return
    fields = body.get("parameters") if "inputs" in body else body
    if isinstance(fields, dict) and fields.get("api_token") in (None, ""):
        fields["api_token"] = caller.hub_token
