import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from lorikeet_server.checkpoint.files import brief, read_json
from lorikeet_server.checkpoint.weight_files import SafetensorsFile
from lorikeet_server.errors import RefusalError

WHOLE = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.bfloat16)})


def with_header(header, data_bytes=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def entry(shape=(2,), offsets=(0, 8), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def read_all(path):
    with SafetensorsFile(path) as file:
        return {name: file.read(name) for name in file.entries}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_tensors_are_read_as_the_safetensors_library_wrote_them(tmp_path, dtype):
    tensors = {str(shape): torch.randn(shape).to(dtype) for shape in [(), (0, 4), (7,), (301, 33), (2, 3, 5)]}
    save_file(tensors, tmp_path / "file", metadata={"format": "pt"})
    torch.testing.assert_close(read_all(tmp_path / "file"), tensors, rtol=0, atol=0)


DAMAGED = {
    "empty": (b"", "it is empty"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "web page": (b"<!DOCTYPE html><html>", "another format"),
    "cut in the length": (WHOLE[:3], "cut short"),
    "cut in the header": (WHOLE[:20], "cut short"),
    "cut in the data": (WHOLE[:-1], f"has {len(WHOLE) - 1} bytes.*promises {len(WHOLE)}"),
    "too long": (WHOLE + b"\0", "promises"),
    "not JSON": (with_header(b"\xff{"), "header can't be read"),
    "deep JSON": (with_header(b"[" * 100_000), "header can't be read"),
    "not an object": (with_header(7), "header can't be read"),
    "negative size": (with_header({"a": entry((-2, -1))}), "header can't be read"),
    "size past 64 bits": (with_header({"a": entry((0, 2**70), (0, 0))}, 0), "header can't be read|shape"),
    "strides past 64 bits": (with_header({"a": entry((0, 2**62, 2**62), (0, 0))}, 0), "shape"),
    "overlap": (with_header({"a": entry(), "b": entry()}), "overlap"),
    "gap": (with_header({"a": entry((1,), (4, 8))}), "gaps"),
    "shape larger than the data": (with_header({"a": entry((2**40,))}), "doesn't fit its shape"),
    "integers": (with_header({"a": entry(dtype="I32")}), "I32"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_file_is_explained(tmp_path, case):
    content, reason = DAMAGED[case]
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(RefusalError, match=reason):
        read_all(tmp_path / "file")


@given(st.integers(0, len(WHOLE) - 1), st.sampled_from(b'\0\xff -.09e"[]{},'))
def test_a_changed_byte_is_refused_or_leaves_every_size_alone(tmp_path_factory, index, byte):
    path = tmp_path_factory.getbasetemp() / "changed.safetensors"
    path.write_bytes(WHOLE[:index] + bytes([byte]) + WHOLE[index + 1 :])
    try:
        tensors = read_all(path)
    except RefusalError:
        return
    assert sorted(tensor.shape for tensor in tensors.values()) == [(2, 3), (4,)]


def test_a_file_that_is_cut_while_it_is_open_is_refused(tmp_path):
    save_file({"a": torch.ones(100_000)}, tmp_path / "file")
    with SafetensorsFile(tmp_path / "file") as file:
        assert not file.was_rewritten()
        os.truncate(tmp_path / "file", 1000)
        assert file.was_rewritten()
        with pytest.raises(RefusalError, match="cut short"):
            file.read("a")


@pytest.mark.parametrize("read", [read_json, read_all])
@pytest.mark.parametrize(
    ("make", "reason"),
    [(lambda _: None, "is missing"), (os.mkdir, "can't be read"), (os.mkfifo, "not a regular file")],
)
def test_what_is_not_a_file_is_refused_without_waiting_for_it(tmp_path, read, make, reason):
    make(tmp_path / "file")
    with pytest.raises(RefusalError, match=reason):
        read(tmp_path / "file")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_from_any_editor_is_read(tmp_path, encoding):
    (tmp_path / "file").write_text('{"name": "é"}', encoding=encoding)
    assert read_json(tmp_path / "file") == {"name": "é"}


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xff\xff", b"[]", b"[" * 100_000], ids=len)
def test_broken_json_is_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(RefusalError, match="JSON"):
        read_json(tmp_path / "file")


def test_a_value_in_a_message_is_short_and_on_one_line():
    assert brief("a\nb") == r'"a\nb"'
    assert len(brief("x" * 10_000)) == 120
