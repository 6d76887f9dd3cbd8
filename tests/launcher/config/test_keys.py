"""The flags of keys and traces, and the file of tenants."""

import pytest

from lorikeet_router.auth.tenants import Tenant
from lorikeet_router.errors import LaunchError

FILE = """\
version = 1

[tenants.acme]
keys = ["s3cret", "older-s3cret"]
adapters = ["acme/", "café-*"]
max_concurrent_requests = 8

[tenants.zed]  # the base model alone
keys = ["zeds-s3cret"]
adapters = []
"""


@pytest.fixture
def file(tmp_path):
    def write(text=FILE, encoding="utf-8"):
        (tmp_path / "tenants").write_bytes(text.encode(encoding))
        return tmp_path / "tenants"

    return write


def test_the_file_is_read_also_as_windows_saves_it(parse, file):
    for text, encoding in ((FILE, "utf-8"), (FILE.replace("\n", "\r\n"), "utf-8-sig")):
        settings = parse(TENANT_KEYS=str(file(text, encoding)), ADMIN_KEY="admins-s3cret\n")
        assert settings.tenant_keys == (
            Tenant("acme", ("s3cret", "older-s3cret"), ("acme/", "café-*"), 8),
            Tenant("zed", ("zeds-s3cret",), ()),
        )
        assert settings.admin_key == ("admins-s3cret",) and "s3cret" not in repr(settings)
    with pytest.raises(LaunchError, match="is not UTF-8"):
        parse("--tenant-keys", file(FILE, "utf-16"))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (FILE, "", "version = 1"),
        (FILE, "version = 1", "only tables of the form"),
        ("version = 1", "version = 3", "version = 1"),
        ("version = 1", "version = true", "version = 1"),
        ("[tenants.zed]", "[tenant.s3cret]", "only tables of the form"),
        ("[tenants.zed]", "[tenants.acme]", r"twice \(at line 8"),
        ("[tenants.zed]", '[tenants."z d"]', "NAME has"),
        ('["zeds-s3cret"]', "[s3cret]", r"not valid TOML.*line 9"),
        ('["zeds-s3cret"]', '"zeds-s3cret"', "zed needs keys"),
        ('["zeds-s3cret"]', '[""]', "zed needs keys"),
        ('["zeds-s3cret"]', '["s3cret"]', "acme and zed share a key"),
        ("adapters = []", "", "zed needs adapters"),
        ("adapters = []", "s3cret = []", "zed has a field that is not"),
        *[('"acme/"', f"'{bad}'", "acme needs adapters") for bad in ("", "/", "./", ".*", "/*", "a/..")],
        *[('"acme/"', f"'{bad}'", "acme needs adapters") for bad in ("a, b", "a*b", "a ", "a\\b")],
        ("= 8", "= 0", "above 0"),
    ],
)
def test_a_mistake_is_refused_without_a_key_in_the_message(parse, file, old, new, reason):
    with pytest.raises(LaunchError, match=reason) as caught:
        parse("--tenant-keys", file(FILE.replace(old, new)))
    assert "s3cret" not in str(caught.value)


def test_no_key_has_two_owners(parse, file):
    with pytest.raises(LaunchError, match="--admin-key and API_KEY share a key"):
        parse("--admin-key", "k", API_KEY="k")
    with pytest.raises(LaunchError, match="--api-key and the tenant acme share a key"):
        parse("--api-key", "s3cret", "--tenant-keys", file())


def test_a_public_address_without_a_key_gets_a_warning(read, file):
    for host in ("0.0.0.0", "::", "192.0.2.1", "llm.test"):
        for flags in ([], ["--admin-key", "k"]):
            (line,) = read("--hostname", host, *flags)[1]
            assert f"Anyone who can reach {host}" in line
        for flags in (["--api-key", "k"], ["--tenant-keys", file()]):
            assert read("--hostname", host, *flags)[1] == []
    for host in ("127.0.0.1", "127.0.0.2", "[::1]", "localhost"):
        assert read("--hostname", host)[1] == []


def test_launching_without_an_admin_key_is_warned_of_or_refused(read, file):
    launch = "--allow-model-launch"
    assert read(launch)[1] == read(launch, "--admin-key", "a", "--api-key", "k")[1] == []
    (line,) = read(launch, "--api-key", "k")[1]
    assert "anyone who has the API key may terminate models" in line
    with pytest.raises(LaunchError, match="no tenant may launch"):
        read(launch, "--tenant-keys", file())
    with pytest.raises(LaunchError, match="anyone who can reach"):
        read(launch, "--hostname", "192.0.2.1")


def test_a_collectors_address(parse):
    for given, url in {
        "c:4317": "http://c:4317",
        "grpc://c:1": "http://c:1",
        "https://c/": "https://c",
    }.items():
        assert parse("--otlp-endpoint", given).otlp_endpoint == url
    for given in ("http://c:4318/v1/traces", "ftp://c", "c:port", "http://user:s3cret@c"):
        with pytest.raises(LaunchError, match="OTLP/gRPC address") as caught:
            parse("--otlp-endpoint", given)
        assert "s3cret" not in str(caught.value)
