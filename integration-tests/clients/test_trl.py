"""TRL's asynchronous GRPO. Its forward pass needs a GPU, so only its code that talks to a server runs."""

import asyncio

import aiohttp
import pytest
import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import AsyncGRPOConfig
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, save_lora_adapter, select_adapter_sync

from ..support.server import serve

PROMPT = [40, 41, 42, 43]


class Sampler(AsyncRolloutLoop):
    """TRL's rollout loop, without the queues, the data set and the rewards that its own process gives it."""

    def __init__(self, config, session):
        self.config, self.session, self.vllm_server_url = config, session, config.vllm_server_base_url
        self.sampling_replay, self.num_sampler_logprobs, self.eos_token_ids = False, 8, [2]

    model_version = 0
    _request_model = property(lambda self: f"trl-policy-v{self.model_version}")


async def rollout(config, version):
    async with aiohttp.ClientSession() as session:
        sampler = Sampler(config, session)
        sampler.model_version = version
        await sampler._check_sampling_replay()
        return await sampler.generate_one_turn(PROMPT)


def test_each_policy_is_loaded_in_a_pause_and_sampled_with_the_trainers_logprobs(model, tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], 0.02)
    flags = ["--dtype", "float32", "--adapter-root", tmp_path, "--allowed-adapter-sources", "local"]
    flags += ["--logprobs-mode", "processed_logprobs", "--max-total-tokens", 128, "--allow-training-controls"]

    def logprobs_of(answer):
        logits = policy(torch.tensor([PROMPT + answer[:-1]])).logits[0, len(PROMPT) - 1 :]
        return (logits / 0.8).log_softmax(-1)[range(len(answer)), answer]

    with serve("--model-id", model, *flags) as server:
        fields = {"temperature": 0.8, "max_completion_length": 8, "vllm_server_base_url": server.url}
        config = AsyncGRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none", **fields)
        accelerator, client = Accelerator(cpu=True), AsyncVLLMClient(server.url)
        client.wait_for_server_ready()
        assert (client.get_max_model_len(), client.get_dtype()) == (128, "torch.float32")
        assert select_adapter_sync(client.get_server_info(), policy, config)
        for version in (1, 2, 3):
            name = f"trl-policy-v{version}"
            client.pause()
            save_lora_adapter(policy, accelerator, "default", folder := str(tmp_path / ".vllm_lora" / name))
            client.load_lora_adapter(name, folder)
            client.resume()
            client.unload_lora_adapter(f"trl-policy-v{version - 1}")

            turn = asyncio.run(rollout(config, version))
            own = logprobs_of(turn.output_ids)
            assert turn.output_log_probs == pytest.approx(own.tolist(), abs=2e-3)
            own.sum().backward()
            optimizer.step()
            assert turn.output_log_probs != pytest.approx(logprobs_of(turn.output_ids).tolist(), abs=2e-3)
