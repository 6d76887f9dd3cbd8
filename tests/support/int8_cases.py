"""Adapters that rounding to int8 leaves as they are, so that its kernels need no wider tolerance."""

from dataclasses import replace

import torch

from lorikeet_kernels.interface import Update
from tests.support.kernel_rig import chunk, matrix, term, update


def on_levels(adapter):
    """An adapter of the same shapes. Each row of A and each column of B has a power of two as its step."""

    def levels(like, steps):
        values = (40 * torch.randn_like(like)).round().clamp(-127, 127)
        values[..., 0] = 127
        return values * steps[..., None]

    def changed(low):
        a_steps = 2.0 ** torch.randint(-10, -7, low.a.shape[:-1])
        b_steps = 2.0 ** torch.randint(-8, -5, next(iter(low.b.values())).mT.shape[:-1])
        b = {part: levels(each.mT, b_steps).mT for part, each in low.b.items()}
        return replace(low, a=levels(low.a, a_steps), b=b)

    return {site: Update(tuple(map(changed, each.terms))) for site, each in adapter.items()}


def embedding_case():
    """A function from a rig to the rows of an embedding with an adapter."""
    table, adapter = matrix(37, 70), on_levels({0: update(term(19, 37, [70]))})

    def run(rig):
        packed, own = rig.backend.pack(table), rig.adapter(adapter)
        step = rig.backend.compile(lambda ops: ops.embed(packed, 1.0, 0))
        return step([chunk(range(37), adapter=own), chunk([1]), chunk([35], adapter=own)]).float().cpu()

    return run
