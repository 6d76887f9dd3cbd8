"""The check on an adapter that the shard, which knows no text, can't make."""

import json
from pathlib import Path

from lorikeet_router.adapters.files import ADDED_TOKENS
from lorikeet_router.errors import AdapterError
from lorikeet_router.text.tokenizer import Tokenizer


def refuse_added_tokens(folder: Path, tokenizer: Tokenizer) -> None:
    """Refuse an adapter that was trained with tokens which the base model's tokenizer would split.

    The file alone proves nothing: trainers save the base's own added tokens beside many adapters.
    """
    try:
        added = json.loads((folder / ADDED_TOKENS).read_bytes())
        own = [token for token, token_id in added.items() if tokenizer.id_of(token) != token_id]
    except FileNotFoundError:
        return
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise AdapterError(
            f"its {ADDED_TOKENS} can't be read as a map from tokens to ids; save the adapter again"
        ) from error
    if own:
        raise AdapterError(
            f"it brings its own added tokens, such as {own[0][:40]!r} in {ADDED_TOKENS}, which isn't "
            "supported; merge it into its base and serve that as the model"
        )
