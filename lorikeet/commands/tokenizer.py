"""Loads the model's tokenizer, with the config and the chat template that the flags give."""

from pathlib import Path

from lorikeet.config.settings import Settings
from lorikeet_router.errors import LaunchError
from lorikeet_router.text.tokenizer import Tokenizer, TokenizerError


def load_tokenizer(settings: Settings, folder: Path) -> Tokenizer:
    try:
        return Tokenizer.load(folder, settings.tokenizer_config_path, settings.chat_template)
    except TokenizerError as error:
        raise LaunchError(str(error)) from error
