"""LiteLLM and LangChain."""

import langchain_openai
import litellm
import pytest

from .common import COUNT, MESSAGES, PROMPT, THOUGHTFUL_CALL, TOOLS, Place

pytestmark = pytest.mark.filterwarnings("ignore:.*ReadOnly", "ignore:deprecated")  # the packages' own
WRITER = {"model": "writer", "max_tokens": COUNT, "temperature": 0, "api_key": "junk", "max_retries": 0}


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")])
def test_litellm_answers_and_recognises_an_overflow(server, reply, provider, path):
    asked = WRITER | {"model": f"{provider}/writer", "api_base": server.url + path}
    assert litellm.completion(**asked, messages=MESSAGES).choices[0].message.content == reply
    chunks = litellm.completion(**asked, messages=MESSAGES, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(**asked, messages=[{"role": "user", "content": "row " * 3000}])


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", "")])
def test_litellm_reads_thoughts_and_calls(thinker, provider, path):
    thinker.says(THOUGHTFUL_CALL)
    asked = {"model": f"{provider}/qwen3", "api_base": thinker.url + path, "api_key": "junk"}
    message = litellm.completion(**asked, messages=MESSAGES, tools=TOOLS).choices[0].message
    assert message.reasoning_content == "By boat."
    assert Place.model_validate_json(message.tool_calls[0].function.arguments).city == "Oslo"


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchains_chat(server, reply, use_responses_api):
    options = WRITER | {"base_url": f"{server.url}/v1", "use_responses_api": use_responses_api}
    chat = langchain_openai.ChatOpenAI(**options)
    assert [message.text for message in chat.batch([MESSAGES] * 6)] == [reply] * 6
    assert "".join(chunk.text for chunk in chat.stream(MESSAGES)) == reply
    chat = langchain_openai.ChatOpenAI(**options | {"max_tokens": 200})
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Place, method=method).invoke(MESSAGES), Place)


def test_langchains_batch_of_completions_is_one_request(server, story):
    assert langchain_openai.OpenAI(**WRITER, base_url=f"{server.url}/v1").batch([PROMPT] * 6) == [story] * 6
