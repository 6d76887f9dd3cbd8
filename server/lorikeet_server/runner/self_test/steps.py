"""The steps in which an op runs, with their sequences' tokens, adapters, blocks and state slots."""

from collections.abc import Sequence
from dataclasses import replace

from lorikeet_kernels.interface import Chunk
from lorikeet_server.runner.self_test.sides import SLOTS, Side

Steps = dict[str, list[Chunk]]  # by name, in order

FEW_TOKENS = 64  # rows of a table that the steps of `first_token_steps` stay within
# Each sequence's prompt length, adapter and blocks, in which -1 is the pool's last.
_SEQUENCES = ((35, 0, (-1, 0, 1)), (1, 1, (2,)), (3, 2, (3,)), (2, None, (4,)))
# These fill the smallest mixed graph. cuBLAS then gets an eager step's shapes and rounds alike, which matters
# because a deep model can amplify any difference.
_GRAPH_SEQUENCES = ((26, 0, (-1, 0)), *_SEQUENCES[1:])
_REPEATS = 16  # of a block in a long context; 256 keys are the fewest that a GPU gives to one program
LONGEST_WINDOW = 272  # the long context reaches past it


def plain_steps(side: Side, sequences: Sequence[tuple[int, int | None, Sequence[int]]] = _SEQUENCES) -> Steps:
    """A step that prefills each sequence, and one that decodes them."""
    prefill, decode = [], []
    for at, (length, number, blocks) in enumerate(sequences):
        adapter = None if number is None else side.adapters[number]
        table = [block % side.block_count for block in blocks]
        window = [block % side.window_block_count for block in blocks]
        *prompt, last = (side.tokens[-1 - 7 * (at + each) % len(side.tokens)] for each in range(length + 1))
        prefill.append(Chunk(prompt, 0, table, adapter, 1, state_writes=[(length, at)], window_blocks=window))
        decode.append(Chunk([last], length, table, adapter, 1, state_slot=at, window_blocks=window))
    return {"prefill": prefill, "decode": decode}


def first_token_steps(side: Side) -> Steps:
    """With the same tokens on both sides."""
    return plain_steps(replace(side, tokens=range(FEW_TOKENS)))


def attention_steps(side: Side, is_windowed: bool) -> Steps:
    """Also a prompt that continues, which flash-attn never takes, and a context that programs split."""
    steps = plain_steps(side)
    prompt, decode = steps["prefill"][0], steps["decode"][0]
    table, window = (
        [*(block for block in each[:-1] for _ in range(_REPEATS)), each[-1]]
        for each in (decode.blocks, decode.window_blocks)
    )
    position = decode.position + (len(table) - len(decode.blocks)) * side.backend.block_size
    steps["chunked prefill"] = [prompt._replace(tokens=prompt.tokens[1:], position=1)]
    steps["long decode"] = [decode._replace(position=position, blocks=table, window_blocks=window)]

    def with_one_table(chunk: Chunk) -> Chunk:
        """A kernel that takes the wrong table then has its sequences overwrite each other."""
        wrong = [0] * len(chunk.blocks)
        return chunk._replace(blocks=wrong) if is_windowed else chunk._replace(window_blocks=wrong)

    return {name: list(map(with_one_table, chunks)) for name, chunks in steps.items()}


def recurrent_steps(side: Side) -> Steps:
    """Also decodes that write their own slot and a snapshot, and steps that go on from each."""
    steps, snapshots = plain_steps(side), SLOTS - len(_SEQUENCES)
    decodes = steps["decode"]
    return steps | {
        "decode": [
            each._replace(state_writes=[(1, snapshots + at), (1, at)]) for at, each in enumerate(decodes)
        ],
        "second decode": decodes,
        "chunked prefill": [steps["prefill"][0]._replace(position=1, state_slot=snapshots)],
    }


def graph_steps(side: Side, vocab_size: int, most_sequences: int) -> Steps:
    """Steps of the whole model, whose tokens are the same on every rank."""
    tokens = range(min(vocab_size, FEW_TOKENS))
    steps = plain_steps(replace(side, tokens=tokens), _GRAPH_SEQUENCES[:most_sequences])
    return steps | {"base model's decode": [chunk._replace(adapter=None) for chunk in steps["decode"]]}
