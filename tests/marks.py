import pytest


def thorough(*case):
    """A case of `parametrize` that only `make test-all` runs."""
    return pytest.param(*case, marks=pytest.mark.thorough)
