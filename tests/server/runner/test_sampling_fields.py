"""The router, shard.proto, the shard and each back end's sampler agree on the sampling parameters."""

from dataclasses import fields, replace

import pytest
import torch

from lorikeet_kernels.interface import SamplingMetadata
from lorikeet_proto import shard_pb2
from lorikeet_router.engine.interface import SamplingParams, Watermark
from lorikeet_router.engine.messages import _sampling_message
from lorikeet_server.runner.sampling import Sampler
from lorikeet_server.startup.hardware import choose_hardware
from tests.support.shard_rig import settings

REQUESTED = {
    "temperature": 0.7,
    "top_k": 3,
    "top_p": 0.6,
    "typical_p": 0.4,
    "logit_bias": ((2, 1.5),),
    "watermark": Watermark(0.5, 2),
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.2,
    "presence_penalty": 0.1,
    "penalize_prompt": True,
    "seed": 9,
    "top_n": 2,
    "min_p": 0.2,
    "min_tokens": 4,
    "all_stop_token_ids": (5, 6),
    "mask": b"\x0f",
    "bad_words": ((3, 1),),
    "processed_logprobs": True,
}
BASE = SamplingMetadata(
    1.0, 0, 1, 0.5, 1, 0, 1, range(32), 0, 1, green_list=b"\xff\1", green_bias=1, biased_ids=[3], biases=[2]
)
CHANGED = {
    "temperature": 3.0,
    "top_k": 2,
    "top_p": 0.3,
    "draw": 0.9,
    "repetition_penalty": 3.0,
    "frequency_penalty": 2.0,
    "presence_penalty": -2.0,
    "history": range(32, 64),
    "counted_from": 30,
    "top_n": 2,
    "typical_p": 0.1,
    "green_list": b"\0\0\0\xf0\xff\xff",
    "green_bias": 4.0,
    "min_p": 0.5,
    "biased_ids": [50],
    "biases": [9],
    "mask": b"\x55" * 7,
    "processed_logprobs": True,
}


def test_the_routers_parameters_fill_the_whole_message():
    assert {field.name for field in fields(SamplingParams)} == REQUESTED.keys()
    filled = {field.name for field, _ in _sampling_message(SamplingParams(**REQUESTED)).ListFields()}
    assert filled == set(shard_pb2.SamplingParams.DESCRIPTOR.fields_by_name)


@pytest.mark.parametrize("name", REQUESTED)
def test_each_of_the_routers_parameters_reaches_the_back_end(name):
    def given_to_the_back_end(sampling):
        sampler = Sampler(_sampling_message(sampling), prompt_length=2, vocab_size=8)
        return sampler.metadata([1, 2, 3])

    plain = SamplingParams(temperature=1.0, min_tokens=int(name != "min_tokens") * 2, all_stop_token_ids=(7,))
    assert given_to_the_back_end(replace(plain, **{name: REQUESTED[name]})) != given_to_the_back_end(plain)


@pytest.mark.parametrize("name", SamplingMetadata._fields)
def test_each_field_has_the_same_effect_on_every_back_end(kernels, name):
    backend, reference = (choose_hardware(settings("", each)).backend for each in (kernels, "reference"))
    logits = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))

    def sampled(sampler, params):
        outputs = sampler.sample(logits.to(sampler.device), [params] * len(logits))
        return [(each.token, list(each.top_ids)) for each in outputs]

    changed = BASE._replace(**{name: CHANGED[name]})
    assert sampled(backend, changed) == sampled(reference, changed) != sampled(reference, BASE)
