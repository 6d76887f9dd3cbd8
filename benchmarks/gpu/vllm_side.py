"""vLLM, through its offline API. This follows its documentation and source, and has never run against it."""

import os
from importlib import import_module

from benchmarks.checkpoints import LORA_RANK
from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.throughput import DTYPE, MIXES, Throughput, measure
from benchmarks.workloads import ModelFiles, adapter_names
from lorikeet.commands.bench.errors import BenchmarkError
from lorikeet.commands.bench.traffic import Request

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # CUDA doesn't survive a fork.
}


def time_vllm(sizes: Sizes, files: ModelFiles) -> Throughput:
    os.environ |= ENVIRONMENT
    vllm, lora, workload = import_module("vllm"), import_module("vllm.lora.request"), sizes.workload
    llm = vllm.LLM(
        model=str(files.model),
        dtype=DTYPE,
        skip_tokenizer_init=True,
        max_num_seqs=workload.concurrency,
        enable_lora=True,
        max_loras=workload.adapters,
        max_lora_rank=LORA_RANK,
    )
    adapters = {
        name: lora.LoRARequest(name, number, str(files.adapter_root / name))
        for number, name in enumerate(adapter_names(workload.adapters), start=1)  # 0 means none
    }

    def serve(requests: list[Request]) -> None:
        wanted = requests[0].new_tokens
        outputs = llm.generate(
            [{"prompt_token_ids": request.prompt} for request in requests],
            vllm.SamplingParams(temperature=0, max_tokens=wanted, ignore_eos=True, detokenize=False),
            lora_request=[adapters[request.adapter] for request in requests if request.adapter] or None,
            use_tqdm=False,
        )
        if (counts := [len(each.outputs[0].token_ids) for each in outputs]) != [wanted] * len(requests):
            raise BenchmarkError(f"vLLM generated {counts} tokens instead of {wanted} for each request.")

    speeds = measure(serve, files, workload, MIXES, sizes.rounds)
    return Throughput(speeds, "its offline API, with LoRA enabled in every mix")
