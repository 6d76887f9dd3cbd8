"""How the tokenizer's files in an adapter's folder differ from the base model's."""

from pydantic import BaseModel

from lorikeet_router.text.config import AddedToken

# All that is read of an adapter for its requests' text.
FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class Changes(BaseModel):
    """Each field is empty where the adapter agrees with the base."""

    tokens: dict[int, AddedToken] = {}  # new ones, and the base's that it matches in another way
    steps: dict[str, object] = {}  # tokenizer.json's `normalizer` and `pre_tokenizer`
    start_ids: list[int] | None = None  # in front of a plain prompt
    template: str | None = None
    named: dict[str, str] = {}  # `bos_token` and the like
    end_ids: set[int] = set()
