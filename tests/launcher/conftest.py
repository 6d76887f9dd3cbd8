import argparse

import pytest

from lorikeet.settings import Settings, add_flags


@pytest.fixture
def parse():
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return lambda *flags: Settings(**vars(parser.parse_args([str(flag) for flag in flags])))
