"""The self-test at start-up passes sound kernels, and refuses each planted fault."""

import importlib
import pkgutil
from dataclasses import replace

import pytest
import torch

from lorikeet_kernels.interface import Chunk, LowRank, Update
from lorikeet_kernels.reference import ReferenceBackend
from lorikeet_server.checkpoint.precision import choose_precision
from lorikeet_server.checkpoint.reader import open_checkpoint
from lorikeet_server.distributed.partition import Partition
from lorikeet_server.errors import RefusalError
from lorikeet_server.model.config import read_spec
from lorikeet_server.model.weights import load_weights
from lorikeet_server.runner.compiled_model import CompiledModel
from tests.support.newer_models import GEMMA_4_E2B, QWEN_3_5, write_config_as_model
from tests.support.quantized_models import WIDE
from tests.support.shard_rig import KERNELS, Shard
from tests.support.tiny_models import write_model

FAST = [name for name in KERNELS if name != "reference"]
CLASSES = {
    "cpu": {"ops": "cpu.recorder.Recorder", "backend": "cpu.backend.CpuBackend"},
    "gpu": {"ops": "gpu.ops.GpuOps", "backend": "gpu.backend.GpuBackend"},
}


def plant_on_cpu(monkeypatch, owner, method, fault):
    """The class is imported only now, since `make gpu-check` collects this file without the native build."""
    found = pkgutil.resolve_name(f"lorikeet_kernels.{CLASSES['cpu'][owner]}")
    monkeypatch.setattr(found, method, fault(getattr(found, method)))


def report(folder, kernels, **settings):
    return Shard(folder, kernels, self_test=True, **{"graph_sizes": []} | settings).model.info.self_test


@pytest.mark.parametrize("family", ["phi3", "phi", "gpt2", "gemma2", "qwen3", "qwen3_moe", "phimoe"])
@pytest.mark.parametrize(("dtype", "most"), [("float32", 1e-4), ("bfloat16", 0.03)])
def test_sound_kernels_pass(tmp_path, family, dtype, most):
    found = report(write_model(tmp_path, family), "cpu", dtype=dtype)
    assert found.checks > 20 and 0 < found.largest_error < most


@pytest.mark.parametrize(("kernels", "quantize"), [("cpu", "int8"), *((name, "int4") for name in FAST)])
def test_sound_quantised_kernels_pass(tmp_path, kernels, quantize):
    assert 0 < report(write_model(tmp_path, "llama", **WIDE), kernels, quantize=quantize).largest_error < 0.04


@pytest.mark.parametrize("kernels", FAST)
def test_a_sound_int8_cache_passes_and_holds_more_tokens(tmp_path, kernels):
    folder = write_model(tmp_path, "qwen3", head_dim=64)
    model = Shard(folder, kernels, self_test=True, int8_cache=True, dtype="bfloat16", graph_sizes=[4]).model
    assert model.info.kv_cache_dtype == "int8" and 0 < model.info.self_test.largest_error < 0.04
    (shape,) = (shape for shape, _ in model.partition.cache_groups())
    assert model.backend.block_bytes(replace(shape, quantized=False)) > 1.88 * model.backend.block_bytes(
        shape
    )


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_sound_quantised_experts_pass(tmp_path, quantize):
    assert 0 < report(write_model(tmp_path, "mixtral", **WIDE), "cpu", quantize=quantize).largest_error < 0.04


@pytest.mark.parametrize("kernels", FAST[1:])
@pytest.mark.parametrize(("dtype", "batch_size"), [("bfloat16", 4), ("float16", 2)])
def test_sound_graphs_pass_in_16_bits_and_all_are_replayed(llama, kernels, dtype, batch_size):
    shard = Shard(
        llama, kernels, self_test=True, dtype=dtype, batch_size=batch_size, graph_sizes=[batch_size]
    )
    assert 0 < shard.model.info.self_test.largest_error < 0.03
    assert shard.model.backend.eager_fallbacks == 0


def test_it_needs_no_room_in_the_cache_and_can_be_skipped(phi3):
    assert report(phi3, "cpu", cache_tokens=16).checks > 20
    assert not Shard(phi3, "cpu").model.info.HasField("self_test")


def with_changed(position, change):
    def fault(sound):
        def faulty(*arguments, **keywords):
            arguments = list(arguments)
            arguments[position] = change(arguments[position])
            return sound(*arguments, **keywords)

        return faulty

    return fault


def without_rank(rank):
    return lambda updates: {site: one for site, one in updates.items() if len(one.terms[0].a) != rank}


def on_steps(change):
    """A fault in the chunks that a compiled pass is given."""

    def fault(compile_pass):
        def faulty(*arguments, **keywords):
            run = compile_pass(*arguments, **keywords)
            return lambda chunks, *rest: run(change(chunks), *rest)

        return faulty

    return fault


def forgetful_decodes(chunks):
    return [
        one._replace(position=max(0, one.position - 1)) if len(one.tokens) == 1 else one for one in chunks
    ]


def wrapped_blocks(chunks):
    """As an offset that overflows: the pool's last block is another's."""
    return [one._replace(blocks=[block % 63 for block in one.blocks]) for one in chunks]


def first_split_only(chunks):
    """As a decode that loses the keys after its first 256."""
    return [one._replace(position=min(one.position, 255)) for one in chunks]


FAULTS = {
    "normalize": ("ops", "normalize", with_changed(2, lambda norm: replace(norm, epsilon=1.0))),
    "gate/up": ("ops", "linear_activation", with_changed(4, lambda _: type(_)("cap", 0.5))),
    "o with": ("ops", "linear_residual", with_changed(3, lambda one: replace(one, site=10**6))),
    "q with": ("backend", "pack_adapter", with_changed(1, without_rank(40))),
    "embedding": ("ops", "embed", with_changed(3, lambda _: 10**6)),
    "attention in a prefill": ("ops", "attend", with_changed(5, lambda one: replace(one, window=20))),
    "attention in a decode": ("backend", "compile", on_steps(forgetful_decodes)),
    "attention in a long": ("backend", "compile", on_steps(first_split_only)),
    "attention": ("backend", "compile", on_steps(wrapped_blocks)),
    "the sampler": (
        "backend",
        "sample",
        with_changed(2, lambda rows: [one._replace(top_k=1) for one in rows]),
    ),
}


@pytest.mark.parametrize("kernels", FAST)
@pytest.mark.parametrize("op", FAULTS)
def test_a_planted_fault_stops_the_start(llama, monkeypatch, kernels, op):
    owner, method, fault = FAULTS[op]
    module, _, name = f"lorikeet_kernels.{CLASSES[kernels][owner]}".rpartition(".")
    owner = getattr(importlib.import_module(module), name)
    monkeypatch.setattr(owner, method, fault(getattr(owner, method)))
    with pytest.raises(RefusalError, match=f"failed: ({op}).* on {kernels} .*--kernels reference"):
        report(llama, kernels)


@pytest.mark.parametrize("kernels", FAST[1:])
def test_sound_shared_keys_windows_and_look_ups_pass(tmp_path, kernels):
    assert report(write_config_as_model(tmp_path, GEMMA_4_E2B), kernels).largest_error < 1e-4


def negated(sound):
    return lambda ops, *arguments: ops.scale(sound(ops, *arguments), -1.0)


def one_table(chunks):
    return [one._replace(window_blocks=()) for one in chunks]


def without_shared_keys(sound):
    return lambda ops, q, k, *rest: sound(ops, q, k, *rest) if k else q


@pytest.mark.parametrize(
    ("model", "owner", "method", "fault", "named"),
    [
        ("gpt2", "ops", "embed_positions", negated, "the table of positions"),
        ("gpt2", "ops", "multiply", with_changed(3, lambda _: type(_)("none")), "the element-wise"),
        ("gpt_oss", "ops", "attend", with_changed(5, lambda one: replace(one, sinks=None)), "attention"),
        ("gemma2", "backend", "compile", on_steps(one_table), "attention"),
        ("gemma2", "ops", "linear_residual", lambda sound: lambda *its: sound(*its[:4]), "the norm after"),
        ("gemma4", "ops", "look_up", negated, "the table of per-layer inputs"),
        ("gemma4", "ops", "attend", without_shared_keys, "attention to another layer's"),
    ],
)
def test_a_fault_in_a_family_s_own_op_stops_the_start(
    tmp_path, monkeypatch, model, owner, method, fault, named
):
    is_newer = model == "gemma4"
    folder = write_config_as_model(tmp_path, GEMMA_4_E2B) if is_newer else write_model(tmp_path, model)
    plant_on_cpu(monkeypatch, owner, method, fault)
    with pytest.raises(RefusalError, match=f"failed: {named}"):
        report(folder, "cpu")


@pytest.mark.parametrize("row", [0, -1])
def test_one_wrong_output_at_an_end_of_the_4_bit_copy_stops_the_start(tmp_path, monkeypatch, row):
    def with_a_wrong_row(weight):
        scales = weight.scales.clone()
        scales[row] *= -4
        return replace(weight, scales=scales)

    folder = write_model(tmp_path, "llama", **WIDE | {"intermediate_size": 512})
    assert report(folder, "cpu", self_drafts=True).checks > report(folder, "cpu").checks
    fault = with_changed(1, lambda parts: [with_a_wrong_row(_) if len(_.codes) == 512 else _ for _ in parts])
    plant_on_cpu(monkeypatch, "backend", "pack_quantized", fault)
    with pytest.raises(RefusalError, match="failed: the 4-bit copy's gate/up"):
        report(folder, "cpu", self_drafts=True)


def test_int8_adapters_that_lose_their_scales_stop_the_start(llama, monkeypatch):
    assert report(llama, "cpu", int8_adapters=True).largest_error < 0.03
    monkeypatch.setattr("lorikeet_kernels.cpu.backend._rank_scales", lambda term: [1.0] * term.rank)
    with pytest.raises(RefusalError, match="with LoRA"):
        report(llama, "cpu", int8_adapters=True)


@pytest.mark.parametrize(("op", "named"), [("convolve", "the convolution"), ("delta_rule", "the delta rule")])
def test_a_recurrent_op_that_confuses_its_slots_stops_the_start(tmp_path, monkeypatch, op, named):
    def in_one_slot(operands):
        return replace(operands, state=operands.state[:1].expand_as(operands.state))

    plant_on_cpu(monkeypatch, "ops", op, with_changed(-1, in_one_slot))
    with pytest.raises(RefusalError, match=f"failed: {named} in a decode"):
        report(write_config_as_model(tmp_path, QWEN_3_5), "cpu")


@pytest.mark.parametrize("kernels", FAST)
def test_experts_that_ignore_their_adapters_stop_the_start(tmp_path, monkeypatch, kernels):
    folder = write_model(tmp_path, "gpt_oss")
    assert report(folder, kernels).largest_error < 1e-4
    module, _, name = f"lorikeet_kernels.{CLASSES[kernels]['ops']}".rpartition(".")
    ops = getattr(importlib.import_module(module), name)
    fault = with_changed(4, lambda experts: replace(experts, down=replace(experts.down, site=10**6)))
    monkeypatch.setattr(ops, "mix_experts", fault(ops.mix_experts))
    with pytest.raises(RefusalError, match="failed: the experts"):
        report(folder, kernels)


@pytest.mark.parametrize("kernels", FAST[1:])
def test_a_norm_that_loses_its_fused_addition_stops_the_start(llama, monkeypatch, kernels):
    from lorikeet_kernels.gpu.kernels import rowwise

    monkeypatch.setattr(rowwise, "add_norm", with_changed(1, lambda _: None)(rowwise.add_norm))
    with pytest.raises(RefusalError, match="failed: gate/up"):
        report(llama, kernels)


@pytest.mark.parametrize("kernels", FAST[1:])
def test_a_graph_that_ignores_later_adapters_stops_the_start(llama, monkeypatch, kernels):
    assert report(llama, kernels, graph_sizes=[4]).largest_error < 1e-4
    sound = CompiledModel.__init__

    def faulty(self, *arguments):
        sound(self, *arguments)
        run = self.forward
        self.forward = lambda chunks: run([chunk._replace(adapter=None) for chunk in chunks])

    monkeypatch.setattr(CompiledModel, "__init__", faulty)
    with pytest.raises(RefusalError, match="CUDA graph"):
        report(llama, kernels, graph_sizes=[4])


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_the_reference_leaves_no_tensor_on_the_host(tmp_path, family):
    """torch refuses to mix the meta device with the host, as it does a GPU."""
    partition, backend = (
        Partition(read_spec(write_model(tmp_path, family))),
        ReferenceBackend(torch.float32, "meta"),
    )
    with open_checkpoint(tmp_path, partition.spec) as checkpoint:
        weights = load_weights(checkpoint, choose_precision(partition, "", checkpoint), backend, int)
    vocabulary, hidden = partition.shape(partition.spec.head)
    term = LowRank(torch.ones(2, hidden), {0: torch.ones(vocabulary, 2)}, 1.0)
    adapter = backend.pack_adapter({partition.spec.head.site: Update((term,), {0: torch.ones(vocabulary)})})
    chunks = [Chunk([1, 2, 3], 0, [0], backend.upload_adapter(adapter), 1), Chunk([4], 17, [1, 2], None, 1)]
    logits = CompiledModel(partition, weights, backend, 3, None).forward(chunks)
    assert (logits.device.type, logits.shape) == ("meta", (2, vocabulary))
