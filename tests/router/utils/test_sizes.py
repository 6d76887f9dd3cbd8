import pytest

from lorikeet_router.utils.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("spellings", "size"),
    [
        (["0", "0GiB"], 0),
        (["1536", "1536B", "1.5KiB", "1.536k"], 1536),
        (["64MiB", "64Mi", "64mib", " 64 MiB "], 64 * 2**20),
        (["64MB", "64M"], 64_000_000),
        (["4.35GB"], 4_350_000_000),  # a float would give one less
        (["2TiB"], 2**41),
    ],
)
def test_parsing(spellings, size):
    assert [parse_size(text) for text in spellings] == [size] * len(spellings)


@pytest.mark.parametrize("text", ["", "MiB", "-1", "1e9", "1,5GB", "1iB", "1PiB", "1GiB2", "inf", "9" * 5000])
def test_what_is_no_size_gets_an_example(text):
    with pytest.raises(ValueError, match="as in 512MiB"):
        parse_size(text)


def test_formatting():
    sizes = [0, 1023, 1024, 3 * 2**19, 2**30, 2**40]
    texts = ["0 bytes", "1023 bytes", "1.0 KiB", "1.5 MiB", "1.0 GiB", "1024.0 GiB"]
    assert [format_size(size) for size in sizes] == texts
