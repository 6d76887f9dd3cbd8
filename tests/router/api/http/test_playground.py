"""How the playground's files are served. integration-tests/browser tests the page itself."""

import re

import pytest
from starlette.testclient import TestClient

from tests.support.live_app import make_app


def test_the_page_and_all_that_it_loads_need_no_key(tmp_path, engine, tokenizer):
    client = TestClient(make_app(tmp_path, engine, tokenizer, api_key="secret"))
    page = client.get("/ui")
    assert page.headers["content-type"] == "text/html; charset=utf-8"
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    pending, kinds = re.findall(r'(?:src|href)="(.*?)"', page.text), {}
    while pending:
        reply = client.get("/" + (path := pending.pop()))
        assert reply.status_code == 200, path
        kinds[path.rpartition(".")[2]] = reply.headers["content-type"].partition(";")[0]
        pending += [f"ui/{name}" for name in re.findall(r'from "\./(.*?)"', reply.text)]
    assert kinds == {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@pytest.mark.parametrize("path", ["/ui/", "/ui/index.html"])
def test_its_other_addresses_redirect_within_any_prefix(client, path):
    assert client.get(path, follow_redirects=False).headers["location"] == "../ui"


@pytest.mark.parametrize("name", ["missing.js", "..%2Fplayground.py", "%2E%2E"])
def test_no_other_file_is_served(client, name):
    reply = client.get(f"/ui/{name}")
    assert (reply.status_code, reply.json()["error_type"]) == (404, "not_found")
