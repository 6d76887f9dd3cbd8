"""How the tokenizer's files in an adapter's folder differ from the base model's."""

from pydantic import BaseModel

from lorikeet_router.text.config import TOOL_TEMPLATE_FILE, AddedToken

# The files of an adapter that decide how its requests are tokenized.
FILES = (
    "added_tokens.json",
    TOOL_TEMPLATE_FILE,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class Changes(BaseModel):
    """An adapter's differences from the base's tokenizer. A field is empty where they agree."""

    tokens: dict[int, AddedToken] = {}  # added tokens that are new, renamed, or have other flags
    steps: dict[str, object] = {}  # tokenizer.json's `normalizer` and `pre_tokenizer`
    start_ids: list[int] | None = None  # the ids in front of a plain prompt
    template: str | None = None
    tool_template: str | None = None
    named: dict[str, str] = {}  # `bos_token` and the like
    end_ids: set[int] = set()
