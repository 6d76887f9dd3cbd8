"""The model's tokenizer, with what the flags replace in it."""

from pathlib import Path

from lorikeet.errors import LaunchError
from lorikeet.settings import Settings
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError


def load_tokenizer(settings: Settings, folder: Path) -> Tokenizer:
    try:
        return Tokenizer.load(folder, settings.tokenizer_config_path, settings.chat_template)
    except TokenizerError as error:
        raise LaunchError(str(error)) from error
