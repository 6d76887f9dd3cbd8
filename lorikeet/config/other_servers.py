"""LoRAX's and TGI's flags and variables that have no effect here.

Each gets a line in the log. A flag is refused instead if ignoring it would change results or safety.
"""

import logging
from dataclasses import dataclass
from enum import Enum

from lorikeet_router.config.flag import Kind
from lorikeet_router.config.values import BOOL, COUNT, SWITCH, TEXT


class Verdict(Enum):
    """What happens to such a flag. The value is the level of its line in the log."""

    UNNEEDED = logging.INFO
    MISSING = logging.WARNING  # the answers are the same, but something that was asked for isn't there
    REFUSED = logging.ERROR


@dataclass(frozen=True)
class Foreign:
    """A rule for flags of another server."""

    names: str  # flags or variables, separated by spaces; each flag but vLLM's has its variable too
    verdict: Verdict
    reason: str
    kind: Kind = TEXT
    only: str = ".+"  # a pattern for the values that the rule applies to; the first matching rule wins


UNNEEDED, MISSING, REFUSED = Verdict

FOREIGN = (
    Foreign(
        "--source --adapter-source --default-adapter-source --preloaded-adapter-source",
        REFUSED,
        "nothing is fetched from Predibase; copy the files to the hub, S3 or a folder",
        only="pbase",
    ),
    Foreign("--speculation-max-batch-size", UNNEEDED, "drafts stop by themselves as the batch grows"),
    Foreign("REQUEST_LOGGER_URL", MISSING, "prompts and answers are sent nowhere; record them in a proxy"),
    Foreign("--ngrok", MISSING, "no tunnel is opened; run ngrok's own agent beside the server", SWITCH),
    Foreign("--ngrok-authtoken --ngrok-edge", UNNEEDED, "no tunnel is opened"),
    Foreign("--predibase-api-token", UNNEEDED, "nothing is fetched from Predibase"),
    Foreign(
        "--trust-remote-code",
        UNNEEDED,
        "every supported model is built in, and no code from a checkpoint is ever run",
        SWITCH,
    ),
    Foreign(
        "--merge-adapter-weights",
        UNNEEDED,
        "--adapter-id gives the same answers unmerged, and other adapters can still be served",
        SWITCH,
    ),
    Foreign("--max-active-adapters", UNNEEDED, "as many are loaded as fit in --adapter-memory"),
    Foreign("--adapter-cycle-time-s", UNNEEDED, "adapters take turns in the pool as requests wait for them"),
    Foreign("--validation-workers", UNNEEDED, "the router has its own threads for long prompts", COUNT),
    Foreign(
        "--waiting-served-ratio --max-waiting-tokens",
        UNNEEDED,
        "a waiting request joins the next step that has room",
    ),
    Foreign(
        "--eager-prefill --chunked-prefill",
        UNNEEDED,
        "prompts are always computed in chunks, beside the running requests",
        BOOL,
    ),
    Foreign("--compile", UNNEEDED, "CUDA graphs are on by default", SWITCH),
    Foreign(
        "--compile-max-batch-size --compile-batch-size --compile-max-rank",
        UNNEEDED,
        "--cuda-graphs sets the batch sizes, and a graph serves adapters of any rank",
    ),
    Foreign("--backend ATTENTION", UNNEEDED, "--kernels chooses the kernels, attention's included"),
    Foreign("--disable-custom-kernels --disable-sgmv", UNNEEDED, "--kernels chooses the kernels", SWITCH),
    Foreign("--memory-wiggle-room", UNNEEDED, "a margin is left, and --cuda-memory-fraction widens it"),
    Foreign(
        "--shard-uds-path --master-addr --master-port",
        UNNEEDED,
        "the shards meet in a private temporary folder",
    ),
    Foreign(
        "--enable-prefill-logprobs", UNNEEDED, "any request may ask for the logprobs of its prompt", SWITCH
    ),
    Foreign("--usage-stats", UNNEEDED, "Lorikeet collects no usage statistics"),
)
