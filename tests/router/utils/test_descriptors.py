import resource

import pytest

from lorikeet_router.utils.descriptors import raise_open_file_limit, reserved_descriptors


@pytest.mark.parametrize(
    ("soft", "hard", "most"), [(1024, 1024, 1024), (1024, 524288, 524288), (256, 2**63 - 1, 10240)]
)
def test_the_limit_is_raised_to_the_highest_possible_less_a_reserve(monkeypatch, soft, hard, most):
    limits = [soft, hard]

    def set_limits(kind, wanted):
        if wanted[0] > most:  # as macOS does below its hard limit
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = wanted

    monkeypatch.setattr(resource, "getrlimit", lambda kind: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", set_limits)
    raise_open_file_limit()
    with reserved_descriptors():
        assert limits == [most, hard]
    assert limits == [most - 64, hard]
