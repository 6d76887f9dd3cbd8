"""vLLM's flags. As in vLLM, they have no variables: conda sets HOST, and any script may set MODEL."""

from lorikeet.config.other_servers import MISSING, REFUSED, UNNEEDED, Foreign
from lorikeet_router.config.values import BOOL, SWITCH

# vLLM's spellings of our flags, by the field that they set.
SPELLINGS = {
    "model_id": ("--model",),
    "quantize": ("--quantization", "-q"),
    "adapter_dtype": ("--lora-dtype",),
    "huggingface_hub_cache": ("--download-dir",),
    "num_shard": ("--tensor-parallel-size", "-tp"),
    "cuda_memory_fraction": ("--gpu-memory-utilization",),
    "eager": ("--enforce-eager",),
    "max_batch_prefill_tokens": ("--max-num-batched-tokens",),
    "prefix_caching": ("--enable-prefix-caching", "--no-enable-prefix-caching"),
    "max_batch_size": ("--max-num-seqs",),
    "max_top_n_tokens": ("--max-logprobs",),
    "hostname": ("--host",),
    "otlp_endpoint": ("--otlp-traces-endpoint",),
}
# vLLM's variables that stand in for ours, by the field that they set.
VARIABLES = {"api_key": "VLLM_API_KEY", "allow_training_controls": "VLLM_SERVER_DEV_MODE"}

_QUANTIZATIONS = {"bitsandbytes": "bitsandbytes-nf4", "awq_marlin": "awq", "gptq_marlin": "gptq"}
# Our word for each of vLLM's values that differs.
VALUES = {
    "--dtype": {"auto": "bfloat16", "half": "float16", "float": "float32"},
    "--quantization": _QUANTIZATIONS,
    "-q": _QUANTIZATIONS,
}

FOREIGN = (
    Foreign("--enable-lora", UNNEEDED, "any request may name an adapter", SWITCH),
    Foreign(
        "--max-loras --max-cpu-loras --max-lora-rank",
        UNNEEDED,
        "adapters of any rank are loaded, as many as fit in --adapter-memory",
    ),
    Foreign("--fully-sharded-loras", UNNEEDED, "there is only one way of sharding adapters", SWITCH),
    Foreign("--enable-auto-tool-choice", UNNEEDED, "any chat may offer tools", SWITCH),
    Foreign("--tool-call-parser", UNNEEDED, "the syntax of tool calls is read off the chat template"),
    Foreign("--guided-decoding-backend", UNNEEDED, "every format is enforced by llguidance"),
    Foreign(
        "--enable-chunked-prefill --no-enable-chunked-prefill",
        UNNEEDED,
        "prompts are always computed in chunks, beside the running requests",
        BOOL,
    ),
    Foreign("--block-size --swap-space", UNNEEDED, "blocks have one size, and are recomputed, not swapped"),
    Foreign("--distributed-executor-backend", UNNEEDED, "the shards are processes on this machine"),
    Foreign("--seed", UNNEEDED, "each request brings or draws its own seed"),
    Foreign(
        "--enable-prompt-tokens-details --enable-request-id-headers",
        UNNEEDED,
        "replies always have them",
        SWITCH,
    ),
    Foreign(
        "--disable-log-requests --disable-log-stats --disable-uvicorn-access-log",
        UNNEEDED,
        "--log-level says what is logged",
        SWITCH,
    ),
    Foreign("--uvicorn-log-level", UNNEEDED, "--log-level says what is logged"),
    Foreign(
        "--tokenizer-mode --load-format",
        UNNEEDED,
        "that is what Lorikeet always does",
        only="auto",
    ),
    Foreign(
        "--pipeline-parallel-size --data-parallel-size",
        UNNEEDED,
        "that is what Lorikeet always does",
        only="1",
    ),
    Foreign("--speculative-config", MISSING, "use --speculate N, and perhaps --draft self"),
    Foreign("--allowed-origins", MISSING, "no site is allowed until --cors-allow-origin names it"),
    Foreign("--load-format", REFUSED, "safetensors are read, or else pytorch_model.bin; leave it out"),
    Foreign(
        "--tokenizer --tokenizer-mode",
        REFUSED,
        "the tokenizer is the model's or the adapter's; put its files in that folder",
    ),
    Foreign("--hf-overrides", REFUSED, "config.json is read as it is; edit a copy of the model's folder"),
    Foreign(
        "--pipeline-parallel-size --data-parallel-size",
        REFUSED,
        "only tensors are sharded; use --num-shard, or several servers",
    ),
)
