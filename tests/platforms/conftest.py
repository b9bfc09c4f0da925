import pytest

from steadyloader._log.progress import say_once


@pytest.fixture(autouse=True)
def nothing_said_yet():
    say_once.cache_clear()
