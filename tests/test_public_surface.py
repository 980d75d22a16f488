"""The public names, commands, routes, columns and keys are those of public_surface.txt."""

import pytest

from tests.public_surface import COMMAND, call, documented, lacking, listed, surface


@pytest.fixture(scope="module")
def today():
    return surface()


def test_nothing_public_is_removed_or_changed(today):
    if gone := lacking(listed(), today):
        pytest.fail(
            "Scripts, config files and stores that work with a release must work with later ones, "
            "but these were removed or changed. Keep them working, and add the new form beside "
            "them:\n" + "\n".join(gone),
            pytrace=False,
        )


def test_whatever_the_manual_documents_is_listed(today):
    if new := lacking(documented(today), listed()):
        pytest.fail(
            f"These are new, and must be kept once released. Run `{COMMAND}`:\n" + "\n".join(new),
            pytrace=False,
        )


def test_only_what_the_manual_documents_is_listed(today):
    assert lacking(listed(), documented(today)) == []


@pytest.mark.parametrize(
    ("after", "breaks"),
    [
        (lambda x, axis=-1, new=0, *, raw=False, more=0: 0, False),
        (lambda x, new=0, axis=-1, *, raw=False: 0, True),
        (lambda x, axis=0, *, raw=False: 0, True),
        (lambda x, axis=-1, *, needed, raw=False: 0, True),
        (lambda y, axis=-1, *, raw=False: 0, True),
        (lambda x, axis=-1: 0, True),
    ],
)
def test_only_a_new_optional_argument_is_an_addition(after, breaks):
    before = dict(call("f", lambda x, axis=-1, *, raw=False: 0))
    assert bool(lacking(before, dict(call("f", after)))) == breaks
