"""Jobs that score a prompt, and transformers' logprobs and hidden states to compare with."""

import torch

from lorikeet_router.engine.interface import Job, SamplingParams
from tests.support.tiny_models import (
    load,
)


def scoring(tokens, adapter=None, new_tokens=1):
    return Job(
        tuple(tokens), new_tokens, sampling=SamplingParams(top_n=2), adapter=adapter, prompt_logprobs=True
    )


def score_error(scored, tokens, judge):
    assert [each.id for each in scored] == tokens[1:]
    rows = judge.logprobs(tokens)[:-1]
    expected = torch.cat([rows.gather(1, torch.tensor(tokens[1:])[:, None]), rows.topk(2).values], dim=1)
    found = [[each.logprob, *(logprob for _, logprob in each.top)] for each in scored]
    return (torch.tensor(found) - expected).abs().max()


@torch.no_grad()
def hidden_states(base, adapter, tokens):
    return load(base, adapter)(input_ids=torch.tensor([tokens]), output_hidden_states=True).hidden_states[-1][
        0
    ]
