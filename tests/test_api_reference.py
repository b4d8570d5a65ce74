"""Every public name is documented, its example runs, and docs/api.md is up to date."""

import doctest
import inspect

import pytest
import torch

import diffperf
from docs import generate_api

PUBLIC_OBJECTS = {f"{module}.{name}": value for module, name, value in generate_api.list_public_objects()}
PUBLIC_METHODS = {
    method.__qualname__: method
    for value in PUBLIC_OBJECTS.values()
    if isinstance(value, type)
    for _, method in generate_api.list_public_members(value)
    if not isinstance(method, property)
}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS | PUBLIC_METHODS)
def test_the_docstring_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docstring = inspect.getdoc((PUBLIC_OBJECTS | PUBLIC_METHODS)[name])
    example = doctest.DocTestParser().get_doctest(docstring, {"torch": torch, "diffperf": diffperf}, name, None, 0)
    assert example.examples
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_every_parameter_is_described(name):
    value = PUBLIC_OBJECTS[name]
    entry = "\n".join(generate_api.format_entry("", name, value)).partition(")`\n")[2]
    assert [each for each in inspect.signature(value).parameters if f"{each}`" not in entry] == []


def test_the_page_is_up_to_date():
    assert generate_api.PAGE.read_text(encoding="utf-8") == generate_api.render_page(), "run `make docs`"
