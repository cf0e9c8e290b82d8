"""Our declarations of the PJRT C API, against the header that the CPU plugin ships."""

import re
import subprocess

import pytest

from tests.doubles.standin import needs_cpu_plugin
from tests.pjrt import plugins
from tests.processes import ROOT
from tools.compiler import cxx

pytestmark = needs_cpu_plugin

LIBRARY = ROOT / "plugin/pjrt"
DECLARED = "".join((LIBRARY / name).read_text() for name in ("c_api.h", "c_api_calls.h"))
# Our own names for parts of other structs.
NOT_IN_PJRT = {"Function", "Header", "ShortHeader"}
XLA_NAMES = {
    "bool": "PRED",
    "bfloat16": "BF16",
    "complex": "C",
    "float": "F",
    "uint": "U",
    "int": "S",
}


def structs(source):
    """Yields the name, the arguments of the `kFunction` and the fields of each struct."""
    source = re.sub(r"//.*", "", source)
    for name, body in re.findall(r"^struct (\w+) \{(.*?)^\};", source, re.DOTALL | re.MULTILINE):
        function = re.search(r"static constexpr Function kFunction\{(.*?)\};", body, re.DOTALL)
        members = body.replace(function[0], "") if function else body
        members = re.sub(r"\(\*(\w+)\)\([^)]*\)", r"\1", members)  # Pointers to functions.
        fields = re.findall(r"(\w+)(?:\{[^{}]*\})?;", members)
        if name not in NOT_IN_PJRT:
            yield name, function and re.split(r",\s*", function[1].strip()), fields


def struct_claims(name, function, fields):
    ours, theirs = f"ours::{name}", f"PJRT_{name}{'_Args' if function else ''}"
    if name == "Api":
        yield f"sizeof({ours}) == offsetof(PJRT_Api, PJRT_Error_Destroy)"
    else:
        yield f"sizeof({ours}) == sizeof({theirs})"
    for field in fields:
        if field == "header":
            yield f"offsetof({ours}, header.struct_size) == offsetof({theirs}, struct_size)"
            yield f"offsetof({ours}, header.extension_start) == offsetof({theirs}, extension_start)"
        else:
            yield f"offsetof({ours}, {field}) == offsetof({theirs}, {field})"
            yield f"sizeof({ours}::{field}) == sizeof({theirs}::{field})"
    if function:
        assert function[0] == f'"PJRT_{name}"'
        slot = f"{ours}::kFunction.slot * sizeof(void*)"
        yield f"sizeof(ours::Api) + {slot} == offsetof(PJRT_Api, PJRT_{name})"


def enum_claims(source):
    for name, body in re.findall(r"enum class (\w+) : int32_t \{(.*?)\}", source, re.DOTALL):
        prefix = "NamedValue" if name == "NamedValue_Type" else name
        for value in re.findall(r"\b[A-Za-z]\w*", body):
            if value != "None":
                yield f"int(ours::{name}::{value}) == PJRT_{prefix}_{value}"


def claims(source):
    for name, function, fields in structs(source):
        # The package has no header for an extension.
        if not function or len(function) == 2:
            yield from struct_claims(name, function, fields)
    yield from enum_claims(source)


def false_claims(all_claims, ours=DECLARED):
    """Returns what the compiler says against `all_claims`, with both headers in one program."""
    ours = ours.replace('#include "plugin/pjrt/c_api.h"', "")
    lines = ["#include <pjrt_c_api.h>", ours, "namespace ours = xla_bridge::pjrt::c_api;"]
    lines += [f'static_assert({claim}, "{claim}");' for claim in all_claims]
    include = plugins.package_directory() / "include"
    done = subprocess.run(
        [*cxx(), "-std=c++17", "-fsyntax-only", "-fpermissive", "-isystem", include, "-xc++", "-"],
        input="\n".join(lines),
        capture_output=True,
        text=True,
        check=False,
    )
    return done.stderr if done.returncode else ""


def test_every_size_offset_slot_and_enumerator_agrees():
    all_claims = list(claims(DECLARED))
    assert len(list(structs(DECLARED))) + len(NOT_IN_PJRT) == len(
        re.findall(r"\nstruct \w+ \{", DECLARED)
    )
    assert false_claims(all_claims) == ""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("size_t num_args{};", "int num_args{};"),
        ("void* kv_try_get_user_arg{};", ""),
        ('"PJRT_Buffer_Destroy", 58', '"PJRT_Buffer_Destroy", 57'),
        ("kMutableZeroCopy = 3", "kMutableZeroCopy = 2"),
    ],
)
def test_a_wrong_declaration_is_noticed(right, wrong):
    assert right in DECLARED
    changed = DECLARED.replace(right, wrong)
    assert "static" in false_claims(claims(changed), changed)


def test_element_types_and_status_codes_agree():
    def xla_name(dtype):
        return (
            re.sub("|".join(XLA_NAMES), lambda m: XLA_NAMES[m[0]], dtype).replace("_", "").upper()
        )

    types = re.findall(r'\{"(\w+)", (\d+),', (LIBRARY / "element_type.cc").read_text())
    names = re.search(r"kNames\{(.*?)\}", (LIBRARY / "plugin.cc").read_text(), re.DOTALL)[1]
    codes = re.findall(r'"(\w+)"', names)
    assert (len(types), len(codes)) == (28, 17)
    all_claims = [f"PJRT_Buffer_Type_{xla_name(dtype)} == {number}" for dtype, number in types]
    all_claims += [f"PJRT_Error_Code_{code} == {number}" for number, code in enumerate(codes)]
    assert false_claims(all_claims) == ""
