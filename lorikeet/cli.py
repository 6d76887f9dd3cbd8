"""The `lorikeet` command."""

import argparse
import logging
import os
import re
import signal
import sys
from importlib.metadata import version

from lorikeet.bench.flags import add_bench_flags
from lorikeet.environment import configure_hub, log_environment
from lorikeet.errors import LaunchError
from lorikeet.flags.reading import add_flags, read_settings
from lorikeet.logs import start_log

logger = logging.getLogger(__name__)

_EPILOG = (
    "A flag can also be set by its variable, as --max-total-tokens by MAX_TOTAL_TOKENS; HOSTNAME is ignored. "
    "LoRAX's, TGI's and vLLM's flags work, get a line in the log, or are refused with the alternative."
)


def main() -> None:
    arguments = vars(_parser().parse_args([_with_hyphens(word) for word in sys.argv[1:]]))
    command = arguments.pop("command")
    if command == "bench":
        from lorikeet.bench.command import bench

        sys.exit(bench(argparse.Namespace(**arguments)))
    if (model := arguments.pop("model", None)) is not None:
        arguments["--model"] = [*arguments["--model"], model]
    if (adapter := arguments.pop("adapter", None)) is not None:
        arguments["--adapter-id"] = [adapter]
    verifying = arguments.pop("verify", False)
    try:
        settings, notices = read_settings(arguments, os.environ)
    except LaunchError as error:
        print(_last_words(error), file=sys.stderr)
        sys.exit(2)  # as for argparse's own complaints

    start_log(settings)
    for level, notice in notices:
        logger.log(level, "%s", notice)
    if settings.env:
        log_environment(settings)
    configure_hub(settings)
    # Until the server is up there is nothing to save, and a download's threads would hold up an exception.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    from lorikeet import launcher  # only now, so that --help is quick and the hub's client is configured

    try:
        if command == "inspect":
            launcher.inspect(settings, verifying=verifying)
        else:
            launcher.launch(settings)
    except LaunchError as error:
        if not settings.json_output:
            sys.exit(_last_words(error))
        logger.critical("%s", error)
        sys.exit(1)


def _with_hyphens(word: str) -> str:
    """vLLM takes --max_model_len too."""
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lorikeet", description="One base model, and any LoRA adapter per request."
    )
    parser.add_argument("--version", action="version", version=f"lorikeet {version('lorikeet')}")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def add_command(name: str, operands: str, purpose: str) -> argparse.ArgumentParser:
        # An abbreviation that works today could become ambiguous with the next flag.
        command = commands.add_parser(
            name, usage=f"%(prog)s {operands}", help=purpose, epilog=_EPILOG, allow_abbrev=False
        )
        command.add_argument("model", nargs="?", metavar="MODEL", help="The same as --model-id")
        add_flags(command)
        return command

    add_command("serve", "[MODEL] [flags]", "serve a model over HTTP")
    inspect = add_command(
        "inspect", "MODEL [flags]", "say whether a model or an adapter can be served, and in what memory"
    )
    inspect.add_argument("--adapter", metavar="ID", help="A folder or an id, to check against the model")
    inspect.add_argument("--verify", action="store_true", help="Compare that adapter's answers with PEFT's")
    add_bench_flags(
        commands.add_parser(
            "bench", usage="%(prog)s URL [flags]", help="measure a running server", allow_abbrev=False
        )
    )
    return parser


def _last_words(error: LaunchError) -> str:
    return f"lorikeet: {str(error).rstrip('.')}."
