"""Which flags the caller of a launch may set."""

import pytest

from lorikeet.config.parsing import settings_from_keywords
from lorikeet_router.errors import LaunchError


def launched(**sent):
    return settings_from_keywords(allow_model_launch=True).configure({"model_id": "org/base"}, sent)


def test_a_launch_says_how_its_model_generates():
    generation = launched(
        reasoning_parser="qwen3", logprobs_mode="processed_logprobs", override_generation_config={"top_k": 5}
    ).generation
    assert (generation.reasoning_parser, generation.logprobs_mode) == ("qwen3", "processed_logprobs")
    assert dict(generation.override_generation_config) == {"top_k": 5}


@pytest.mark.parametrize(
    "name", ["adapter_root", "adapter_upload_root", "generation_config", "download_dir", "model", "api_key"]
)
def test_a_launch_names_no_file_and_no_key(name, tmp_path):
    with pytest.raises(LaunchError, match=f"may not set {name}"):
        launched(**{name: str(tmp_path)})
