import argparse

import pytest

from lorikeet.config.parsing import add_flags, read_settings


@pytest.fixture(scope="package")
def read():
    """From flags, and variables as keywords, to the settings and the lines for the log."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add_flags(parser)

    def read(*flags, **variables):
        settings, notices = read_settings(vars(parser.parse_args([str(flag) for flag in flags])), variables)
        return settings, [line for _, line in notices]

    return read


@pytest.fixture
def parse(read):
    return lambda *flags, **variables: read(*flags, **variables)[0]
