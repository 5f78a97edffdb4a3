"""Every public name is documented, and the reference page matches the docstrings."""

import doctest
import inspect
from pathlib import Path
from typing import Any

import pytest

import hookpatch as hp

from support import reference_page

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"


def test_reference_page_is_up_to_date(request):
    if request.config.getoption("--update-docs"):
        PAGE.write_text(reference_page.render_page(), encoding="utf-8")
    assert PAGE.read_text(encoding="utf-8") == reference_page.render_page(), (
        "Run with --update-docs."
    )
    unlisted = set(hp.__all__) - set(reference_page.NAMES) - {"GENERATED", "mappings", "toy"}
    assert all(issubclass(getattr(hp, name), Exception) for name in unlisted)


@pytest.mark.parametrize("name", reference_page.NAMES)
def test_public_name_has_type_annotations_return_description_and_example(name):
    public_object = getattr(hp, name)
    assert ">>> " in public_object.__doc__
    if not inspect.isclass(public_object):
        assert "Return" in public_object.__doc__
        for parameter in inspect.signature(public_object).parameters.values():
            # Only keyword arguments that are forwarded to transformers may be untyped.
            assert parameter.annotation is not Any or parameter.name.endswith("_kwargs")


@pytest.mark.examples
@pytest.mark.parametrize("name", reference_page.NAMES)
def test_docstring_example_passes_doctest(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        getattr(hp, name).__doc__, {"hp": hp}, name, name, 0
    )
    assert not doctest.DocTestRunner().run(example).failed
