"""flash-attn where it is installed, and otherwise a stand-in that follows its documented conventions."""

import itertools
import sys
from dataclasses import replace

import pytest
import torch

from lorikeet_kernels.gpu.backend import GpuBackend
from lorikeet_kernels.gpu.flash import FlashAttention, find_flash_attention
from tests.support.attention_cases import Case


def stand_in(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    *,
    softmax_scale,
    causal,
    window_size,
    softcap,
):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape[2] % 8 == 0
    assert cu_seqlens_q.equal(cu_seqlens_k) and cu_seqlens_q[-1] == len(q) and causal
    assert max_seqlen_q == max_seqlen_k == cu_seqlens_q.diff().max()
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    out = torch.empty_like(q)
    for rows in itertools.starmap(slice, itertools.pairwise(cu_seqlens_q.tolist())):
        scores = torch.einsum("qhd,khd->hqk", q[rows].float(), k[rows]) * softmax_scale
        scores = softcap * torch.tanh(scores / softcap) if softcap > 0 else scores
        seen = torch.ones_like(scores, dtype=torch.bool).tril()
        if window_size[0] >= 0:  # token i sees keys i - left to i + right, both included
            seen = seen.triu(-window_size[0])
        out[rows] = torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(2), v[rows])
    return out


@pytest.fixture(scope="module", params=["bfloat16", "float16"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.mark.parametrize(
    ("size", "options", "calls"),
    [
        (32, {}, 2),
        (32, {"window": 1}, 2),
        (32, {"window": 5, "cap": 1.5}, 2),
        (12, {}, 0),
        (16, {"sinks": True, "group": 2}, 0),
    ],
)
def test_it_serves_the_steps_whose_prompts_are_whole(native, reference, device, dtype, size, options, calls):
    real = find_flash_attention(dtype) if device.torch_device.type == "cuda" else None
    seen = []

    def varlen(*args, **options):
        seen.append(args)
        return (real.varlen if real else stand_in)(*args, **options)

    rig = replace(native, backend=GpuBackend(dtype, device, flash=FlashAttention("2", varlen)))
    whole, beside_a_single, continued, decode = [20, 7, 0], [1, 0, 18], [5, 1, 0], [1, 0, 0]
    Case([whole, beside_a_single, continued, decode], size, kv_heads=1, **options).check(rig, reference)
    assert len(seen) == calls


def test_an_installed_one_is_found_and_a_broken_one_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "flash_attn", None)  # so that the end of the test removes ours
    del sys.modules["flash_attn"]
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    assert find_flash_attention(torch.float32) is None
    with pytest.raises(ImportError, match="undefined symbol"):
        find_flash_attention(torch.float16)
    (tmp_path / "flash_attn.py").write_text("__version__, flash_attn_varlen_func = '2.8.3', print")
    assert find_flash_attention(torch.float16) == FlashAttention("2.8.3", print)
