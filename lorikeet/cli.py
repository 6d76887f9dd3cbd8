"""The `lorikeet` command."""

import argparse
import difflib
import logging
import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

from lorikeet.commands.bench.flags import add_bench_flags
from lorikeet.commands.push import add_push_flags, push
from lorikeet.config.environment import configure_hub, log_environment
from lorikeet.config.parsing import add_flags, read_settings
from lorikeet.config.settings import Settings
from lorikeet.logs import start_log
from lorikeet_router.config import VERSION
from lorikeet_router.errors import LaunchError

logger = logging.getLogger(__name__)

_EPILOG = (
    "Each flag can also be set by an environment variable: MAX_TOTAL_TOKENS for --max-total-tokens. "
    "HOSTNAME and ENV are not read. LoRAX's and TGI's flags, and vLLM's common ones, are accepted too; "
    "the log says which have no effect here."
)


def main() -> None:
    arguments = vars(build_parser().parse_args([_with_hyphens(word) for word in sys.argv[1:]]))
    command = arguments.pop("command")
    if command == "push":
        sys.exit(push(argparse.Namespace(**arguments)))
    if command == "bench":
        from lorikeet.commands.bench.command import bench

        sys.exit(bench(argparse.Namespace(**arguments)))
    if (model := arguments.pop("model", None)) is not None:
        arguments["--model"] = [*arguments["--model"], model]
    _take_model_from_keys(arguments)
    if (adapter := arguments.pop("adapter", None)) is not None:
        arguments["--adapter-id"] = [adapter]
    verifying = arguments.pop("verify", False)
    files = [arguments.pop(name) for name in ("input_file", "output_file") if name in arguments]
    try:
        settings, notices = read_settings(arguments, os.environ, serving=command != "inspect")
    except LaunchError as error:
        print(_exit_message(error), file=sys.stderr)
        sys.exit(2)  # as for argparse's own complaints

    start_log(settings.server.monitoring)
    for level, notice in notices:
        logger.log(level, "%s", notice)
    if settings.env:
        log_environment(settings)
    configure_hub(settings)
    # Ctrl-C ends start-up at once. Nothing needs saving, and a download's threads would delay an exception.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    try:
        _run("verify" if verifying else command, settings, files)
    except LaunchError as error:
        if not settings.json_output:
            sys.exit(_exit_message(error))
        logger.critical("%s", error)
        sys.exit(1)


def _run(command: str, settings: Settings, files: list[Path]) -> None:
    # The imports wait until now, so that --help is quick and the hub's client is configured first.
    if command == "serve":
        from lorikeet.commands.serve.command import serve

        serve(settings)
    elif command == "run-batch":
        from lorikeet.commands.run_batch.command import run_batch

        run_batch(settings, *files)
    elif command == "inspect":
        from lorikeet.commands.inspect import inspect

        inspect(settings.runtime)
    else:
        from lorikeet.commands.verify.command import verify

        verify(settings.runtime)


def _take_model_from_keys(arguments: dict[str, Any]) -> None:
    """Read `--api-key KEY MODEL` as one key and the model, if nothing else names a model."""
    is_named = os.environ.get("MODEL_ID") or any(
        arguments[name] for name in ("--model", "--model-id", "--config")
    )
    is_one_flag = sum(_with_hyphens(word).partition("=")[0] == "--api-key" for word in sys.argv) == 1
    if not is_named and is_one_flag and len(arguments["--api-key"]) == 2:
        arguments["--model"] = [arguments["--api-key"].pop()]


def _with_hyphens(word: str) -> str:
    """Accept underscores in a flag's name, as vLLM does in --max_model_len."""
    return re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word)


class _CommandParser(argparse.ArgumentParser):
    """A command's parser, which answers an unknown flag with the nearest known one."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        # The values are left out, since they may be keys.
        if names := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            self.error("; ".join(map(self._explain, names)))
        return parsed, unknown

    def _explain(self, name: str) -> str:
        known = list(self._option_string_actions)
        near = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8)
        near = near or [flag for flag in known if len(name) > 4 and name.lstrip("-").lower() in flag][:3]
        near = near or difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)
        advice = f"did you mean {' or '.join(near)}?" if near else "see --help"
        return f"unknown flag {name} ({advice})"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lorikeet", description="One base model, and any LoRA adapter per request."
    )
    parser.add_argument("--version", action="version", version=f"lorikeet {VERSION}")
    commands = parser.add_subparsers(
        required=True, dest="command", metavar="COMMAND", parser_class=_CommandParser
    )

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
    inspect.add_argument(
        "--adapter", metavar="ID", help="An adapter's folder or id, to check against the model"
    )
    inspect.add_argument(
        "--verify", action="store_true", help="Also run the adapter, and compare its answers with PEFT's"
    )
    add_push_flags(
        commands.add_parser(
            "push",
            usage="%(prog)s URL FOLDER [flags]",
            help="upload an adapter to a running server",
            allow_abbrev=False,
        )
    )
    batch = add_command("run-batch", "[MODEL] -i FILE -o FILE [flags]", "answer a file of requests")
    for short, long, meaning in (
        ("-i", "--input-file", "The requests, in OpenAI's batch format"),
        ("-o", "--output-file", "The results. If it exists, the run goes on from where it stopped"),
    ):
        batch.add_argument(short, long, type=Path, required=True, metavar="FILE", help=meaning)
    add_bench_flags(
        commands.add_parser(
            "bench", usage="%(prog)s URL [flags]", help="measure a running server", allow_abbrev=False
        )
    )
    return parser


def _exit_message(error: LaunchError) -> str:
    return f"lorikeet: {str(error).rstrip('.')}."
