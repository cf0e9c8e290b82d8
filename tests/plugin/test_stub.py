"""`_core.pyi` has the names of the extension, and the arguments that nanobind reports."""

import ast
import pathlib
import re

import pytest

from xla_bridge import _core

STUB = ast.parse(pathlib.Path(_core.__file__).with_name("_core.pyi").read_text())


def declared(scope):
    """Returns the functions, classes and variables of a module or class of the stub."""
    return {
        node.target.id if isinstance(node, ast.AnnAssign) else node.name: node
        for node in scope.body
        if isinstance(node, ast.AnnAssign | ast.FunctionDef | ast.ClassDef)
        and ": TypeAlias =" not in ast.unparse(node).partition("\n")[0]
    }


def arguments(function):
    """Returns how many arguments are positional only, and the names of the others."""
    given = function.args
    names = [each.arg for each in (*given.posonlyargs, *given.args, *given.kwonlyargs)]
    made_up = sum(bool(re.fullmatch(r"self|arg\d", name)) for name in names)
    unnamed = max(len(given.posonlyargs), made_up)
    return unnamed, names[unnamed:], len(given.defaults)


def bound_arguments(function):
    return [arguments(ast.parse(f"{text}: ...").body[0]) for text in signatures(function)]


def signatures(function):
    # A default value is written as a backslash and its index.
    return [text.replace("\\=", "").replace("\\", "") for text, *_ in function.__nb_signature__]


SCOPES = {"_core": (_core, STUB)} | {
    name: (getattr(_core, name), node)
    for name, node in declared(STUB).items()
    if isinstance(node, ast.ClassDef) and not name.startswith("_")
}


@pytest.mark.parametrize("name", SCOPES)
def test_stub_has_the_same_names(name):
    real, stub = SCOPES[name]
    in_stub = {each for each in declared(stub) if not each.startswith("_")}
    assert in_stub == {each for each in vars(real) if not each.startswith("_")}


@pytest.mark.parametrize("name", SCOPES)
def test_stub_has_the_same_arguments(name):
    real, stub = SCOPES[name]
    wrong = {}
    for member, node in declared(stub).items():
        function = vars(real).get(member)
        is_bound = isinstance(node, ast.FunctionDef) and hasattr(function, "__nb_signature__")
        if is_bound and arguments(node) not in bound_arguments(function):
            wrong[member] = signatures(function)
    assert not wrong
