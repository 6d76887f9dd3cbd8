from lorikeet_server.adapters.host_tier import HostTier
from lorikeet_server.adapters.loader import LoadedAdapter


def disk_reads(budget, sizes, keys):
    tier, reads = HostTier(budget), []
    for key in keys:

        def from_disk(key=key):
            reads.append(key)
            return LoadedAdapter(key, sizes[key], b"", 1)

        assert tier.fetch(key, from_disk).packed == key
    return "".join(reads)


def test_the_longest_unused_leaves_first():
    assert disk_reads(128, dict.fromkeys("abc", 64), "abacab") == "abcb"


def test_an_adapter_counts_as_its_own_size():
    assert disk_reads(130, dict.fromkeys("ab", 65), "aba") == "ab"
    assert disk_reads(129, dict.fromkeys("ab", 65), "aba") == "aba"


def test_one_that_is_too_large_drives_out_no_other():
    assert disk_reads(128, {"a": 64, "b": 129}, "abab") == "abb"
