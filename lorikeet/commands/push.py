"""`lorikeet push URL FOLDER --name ID`: uploads an adapter. It imports little until it runs."""

import argparse
import os
import sys


def add_push_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="The server's address, such as http://127.0.0.1:3000")
    parser.add_argument("folder", metavar="FOLDER", help="A PEFT adapter's folder, or a trainer's checkpoint")
    parser.add_argument("--name", metavar="ID", help="The adapter's id (default: the folder's name)")
    parser.add_argument("--model", metavar="NAME", help="Its base model, on a server that has several")
    parser.add_argument(
        "--api-key",
        "--admin-key",
        metavar="KEY",
        help="The admin key, or a tenant's key (default: $ADMIN_KEY, or else $API_KEY)",
    )


def push(args: argparse.Namespace) -> int:
    """Upload the adapter, print its version, and return the exit status."""
    from lorikeet.client import Client, LorikeetError

    url = args.url if "://" in args.url else f"http://{args.url}"
    url = url.rstrip("/").removesuffix("/v1")  # the address that OpenAI's clients are given
    key = args.api_key or os.environ.get("ADMIN_KEY") or os.environ.get("API_KEY")
    try:
        with Client(url, api_key=key) as client:
            uploaded = client.upload_adapter(args.folder, name=args.name, model=args.model, progress=True)
    except (LorikeetError, ValueError, OSError) as error:
        print(f"lorikeet: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(f"{uploaded.id} is at version {uploaded.version}")
    return 0
