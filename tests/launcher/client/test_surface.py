import inspect
import subprocess
import sys
from pathlib import Path

import lorikeet.client
from lorikeet import AsyncClient, Client

IMPORTS = """
import sys
import lorikeet
assert "httpx2" not in sys.modules
lorikeet.Client(), lorikeet.AsyncClient()
print(*sys.modules)
"""


def test_importing_the_clients_imports_nothing_of_the_server():
    modules = set(subprocess.check_output([sys.executable, "-c", IMPORTS], text=True).split())
    assert "httpx2" in modules
    assert not modules & {
        "torch",
        "numpy",
        "starlette",
        "pydantic",
        "uvicorn",
        "grpc",
        "lorikeet_router",
    }


def test_both_clients_have_the_same_methods_and_the_page_names_all():
    def methods(kind):
        names = [name for name in dir(kind) if name[0] != "_" and "close" not in name]
        return {name: inspect.signature(getattr(kind, name)) for name in names}

    assert methods(Client) == methods(AsyncClient)
    assert list(methods(Client)["generate"].parameters) == ["self", "prompt", "options"]
    page = (Path(__file__).parents[3] / "docs/reference/client.md").read_text()
    assert [name for name in (*methods(Client), *lorikeet.client.__all__) if f"`{name}" not in page] == []
