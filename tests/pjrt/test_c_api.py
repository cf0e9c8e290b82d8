"""Our declarations of the PJRT C API, against the headers that two packages ship.

TensorFlow has the version that we declare, with its extensions. The CPU plugin has an older one.
"""

import importlib.util
import pathlib
import re
import subprocess

import pytest

from tests.doubles.standin import needs_cpu_plugin
from tests.packages import needs
from tests.pjrt import plugins
from tests.processes import ROOT
from tools.compiler import cxx

pytestmark = needs_cpu_plugin

LIBRARY = ROOT / "plugin/pjrt"
DECLARED = "".join((LIBRARY / name).read_text() for name in ("c_api.h", "c_api_calls.h"))
# Our own names for parts of other structs.
NOT_IN_PJRT = {"Function", "Header", "ShortHeader"}
# The fields that the CPU plugin's version lacks, all at the end of their struct.
ADDED_SINCE_0_81 = {
    "ExecuteOptions": (
        "multi_slice_config",
        "use_major_to_minor_data_layout_for_callbacks",
        "hlo_output_callbacks",
        "num_hlo_output_callbacks",
    )
}
# The stream extension does not name the members of its table after their functions.
TABLE_MEMBERS = {
    "Get_Stream_For_External_Ready_Events": "get_stream",
    "Wait_Until_Buffer_Ready_On_Stream": "wait_stream",
}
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


def struct_claims(name, function, fields, added=()):
    ours, theirs = f"ours::{name}", f"PJRT_{name}{'_Args' if function else ''}"
    if name == "Api":
        yield f"sizeof({ours}) == offsetof(PJRT_Api, PJRT_Error_Destroy)"
    elif added:
        assert tuple(fields[-len(added) :]) == added
        yield f"offsetof({ours}, {added[0]}) == sizeof({theirs})"
    else:
        yield f"sizeof({ours}) == sizeof({theirs})"
    for field in fields:
        if field == "header":
            yield f"offsetof({ours}, header.struct_size) == offsetof({theirs}, struct_size)"
            if name not in TABLE_MEMBERS:  # Those begin with their size alone.
                start = "extension_start"
                yield f"offsetof({ours}, header.{start}) == offsetof({theirs}, {start})"
        elif field not in added:
            yield f"offsetof({ours}, {field}) == offsetof({theirs}, {field})"
            yield f"sizeof({ours}::{field}) == sizeof({theirs}::{field})"
    if function:
        yield slot_claim(name, function)


def extension_of(function):
    """Such as "Stream", or None for a function of the main table and for a plain struct."""
    return function[2].removeprefix("Extension_Type::") if function and function[2:] else None


def slot_claim(name, function):
    assert function[0] == f'"PJRT_{name}"'
    extension = extension_of(function)
    head = "ours::Extension_Base" if extension else "ours::Api"
    table = f"PJRT_{extension}_Extension" if extension else "PJRT_Api"
    member = TABLE_MEMBERS.get(name, f"PJRT_{name}")
    slot = f"ours::{name}::kFunction.slot * sizeof(void*)"
    return f"sizeof({head}) + {slot} == offsetof({table}, {member})"


def enum_claims(source):
    for name, body in re.findall(r"enum class (\w+) : int32_t \{(.*?)\}", source, re.DOTALL):
        prefix = "NamedValue" if name == "NamedValue_Type" else name
        for value in re.findall(r"\b[A-Za-z]\w*", body):
            if value != "None":
                yield f"int(ours::{name}::{value}) == PJRT_{prefix}_{value}"


class Version081:
    """The CPU plugin's header. Its package has none for an extension."""

    headers = ("pjrt_c_api.h",)

    def include_directory(self):
        return plugins.package_directory() / "include"

    def claims(self, source):
        yield "PJRT_API_MINOR == 81"
        for name, function, fields in structs(source):
            if not extension_of(function):
                yield from struct_claims(name, function, fields, ADDED_SINCE_0_81.get(name, ()))
        yield from enum_claims(source)


class Version0115:
    """TensorFlow's headers."""

    headers = tuple(
        f"xla/pjrt/c/pjrt_c_api{part}.h" for part in ("", "_stream_extension", "_layouts_extension")
    )

    def include_directory(self):
        return pathlib.Path(importlib.util.find_spec("tensorflow").origin).with_name("include")

    def claims(self, source):
        yield "PJRT_API_MINOR == 115"
        for struct in structs(source):
            yield from struct_claims(*struct)
        yield from enum_claims(source)


each_version = pytest.mark.parametrize(
    "version",
    [
        pytest.param(Version081(), id="0.81"),
        pytest.param(Version0115(), id="0.115", marks=needs("tensorflow")),
    ],
)


def false_claims(version, all_claims, ours=DECLARED):
    """Returns what the compiler says against `all_claims`, with both headers in one program."""
    ours = ours.replace('#include "plugin/pjrt/c_api.h"', "")
    lines = [f"#include <{header}>" for header in version.headers]
    lines += [ours, "namespace ours = xla_bridge::pjrt::c_api;"]
    lines += [f'static_assert({claim}, "{claim}");' for claim in all_claims]
    include = version.include_directory()
    done = subprocess.run(
        [*cxx(), "-std=c++17", "-fsyntax-only", "-fpermissive", "-isystem", include, "-xc++", "-"],
        input="\n".join(lines),
        capture_output=True,
        text=True,
        check=False,
    )
    return done.stderr if done.returncode else ""


def assert_is_noticed(version, right, wrong):
    assert right in DECLARED
    changed = DECLARED.replace(right, wrong)
    assert "static" in false_claims(version, version.claims(changed), changed)


@each_version
def test_every_size_offset_slot_and_enumerator_agrees(version):
    assert len(list(structs(DECLARED))) + len(NOT_IN_PJRT) == len(
        re.findall(r"\nstruct \w+ \{", DECLARED)
    )
    assert false_claims(version, version.claims(DECLARED)) == ""


@each_version
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("size_t num_args{};", "int num_args{};"),
        ("void* kv_try_get_user_arg{};", ""),
        ('"PJRT_Buffer_Destroy", 58', '"PJRT_Buffer_Destroy", 57'),
        ("kMutableZeroCopy = 3", "kMutableZeroCopy = 2"),
    ],
)
def test_a_wrong_declaration_is_noticed(version, right, wrong):
    assert_is_noticed(version, right, wrong)


@needs("tensorflow")
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("size_t num_hlo_output_callbacks{};", ""),
        ("ShortHeader header{};", "Header header{};"),
        ("1, Extension_Type::Stream", "0, Extension_Type::Stream"),
        ("3, Extension_Type::Layouts", "2, Extension_Type::Layouts"),
        ("size_t serialized_bytes_size{};", "int serialized_bytes_size{};"),
    ],
)
def test_a_wrong_declaration_of_an_extension_or_a_new_field_is_noticed(right, wrong):
    assert_is_noticed(Version0115(), right, wrong)


@each_version
def test_element_types_and_status_codes_agree(version):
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
    assert false_claims(version, all_claims) == ""
