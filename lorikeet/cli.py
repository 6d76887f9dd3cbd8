"""The `lorikeet` command."""

import argparse
import logging
import signal
import sys
from importlib.metadata import version

from lorikeet.errors import LaunchError
from lorikeet.settings import Settings, add_flags


def main() -> None:
    parser = argparse.ArgumentParser(
        "lorikeet", description="One base model, and any LoRA adapter per request."
    )
    parser.add_argument("--version", action="version", version=f"lorikeet {version('lorikeet')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # An abbreviation that works today could become ambiguous with the next flag.
    add_flags(commands.add_parser("serve", help="serve a model over HTTP", allow_abbrev=False))
    settings = Settings(**vars(parser.parse_args()))

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for package in ("lorikeet", "lorikeet_router"):
        logging.getLogger(package).setLevel(logging.INFO)
    # Until the server is up there is nothing to save, and a download's threads would hold up an exception.
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    from lorikeet.launcher import launch  # only now, so that --help is quick

    try:
        launch(settings)
    except LaunchError as error:
        sys.exit(f"lorikeet: {str(error).rstrip('.')}.")
