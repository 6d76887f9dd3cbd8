import pytest

from lorikeet_router.errors import LaunchError
from lorikeet_router.startup.model import load_tokenizer
from tests.support.tiny_tokenizers import write_tokenizer


def test_another_tokenizer_config_is_read_instead_of_the_models(parse, tmp_path):
    write_tokenizer(tmp_path)
    load_tokenizer(parse().runtime, tmp_path)
    (other := tmp_path / "other.json").write_text("no JSON")
    with pytest.raises(LaunchError, match=r"other\.json"):
        load_tokenizer(parse("--tokenizer-config-path", other).runtime, tmp_path)
