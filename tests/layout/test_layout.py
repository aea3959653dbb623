"""Our Win32 declarations agree with mingw-w64's headers: 64-bit by running, 32-bit by compiling."""

import ctypes
import io
import runpy
import shutil
import subprocess
from unittest import mock

import pytest

from tests.bed import wine
from tests.bed.cache import ROOT
from tests.bed.process import Command

GCC = {64: "x86_64-w64-mingw32-gcc", 32: "i686-w64-mingw32-gcc"}
pytestmark = pytest.mark.skipif(not all(map(shutil.which, GCC.values())), reason="needs mingw")

HEADERS = """
#define _WIN32_WINNT 0x0A00
#include <windows.h>
#include <psapi.h>
#include <stddef.h>
#include <stdio.h>
#include <tlhelp32.h>
#include <winternl.h>
"""

# What mingw-w64 10 lacks, from Microsoft's documentation, hcsshim and phnt.
# Sizes are by pointer width.
STRUCTS_NOT_IN_MINGW = {
    "JOBOBJECT_FREEZE_INFORMATION": {64: 16, 32: 16},
    "JOBOBJECT_MEMORY_USAGE_INFORMATION": {64: 16, 32: 16},
    "OBJECT_DIRECTORY_INFORMATION": {64: 32, 32: 16},
    "PROCESS_MEMORY_COUNTERS_EX2": {64: 96, 32: 56},
}
CONSTANTS_NOT_IN_MINGW = {
    "DIRECTORY_QUERY": 0x1,
    "JOB_OBJECT_CPU_RATE_CONTROL_MIN_MAX_RATE": 0x10,
    "JOB_OBJECT_OPERATION_FREEZE": 0x1,
    "JobObjectFreezeInformation": 18,
    "JobObjectMemoryUsageInformation": 28,
}


def load(module, bits):
    """The module's names, as they would be with pointers of that width."""
    word = {64: ctypes.c_uint64, 32: ctypes.c_uint32}[bits]
    with mock.patch.multiple(ctypes, c_size_t=word, c_void_p=word):
        return runpy.run_path(str(ROOT / "jobctl" / "_kernel" / "windows" / f"{module}.py"))


def structs(bits):
    return {name: cls for name, cls in load("structs", bits).items() if hasattr(cls, "_fields_")}


def constants():
    return {name: value for name, value in load("constants", 64).items() if name[0].isupper()}


def claims(bits):
    """C expressions, each with the value that our declarations give it."""
    found = {
        f"(DWORD){name}": value
        for name, value in constants().items()
        if name not in CONSTANTS_NOT_IN_MINGW
    }
    for name, cls in structs(bits).items():
        fields = [field for field, _ in cls._fields_]
        if name == "PROCESS_MEMORY_COUNTERS_EX2":  # It adds two fields to one that mingw has.
            name, fields = "PROCESS_MEMORY_COUNTERS_EX", fields[:-2]
        elif name in STRUCTS_NOT_IN_MINGW:
            continue
        else:
            found[f"sizeof({name})"] = ctypes.sizeof(cls)
        for field in fields:
            found[f"offsetof({name}, {field})"] = getattr(cls, field).offset
            found[f"sizeof((({name} *)0)->{field})"] = getattr(cls, field).size
    assert found["sizeof(JOBOBJECT_EXTENDED_LIMIT_INFORMATION)"] == {64: 144, 32: 112}[bits]
    return found


def compile_c(bits, source, *options):
    gcc = [GCC[bits], "-x", "c", "-", *options]
    done = subprocess.run(gcc, input=HEADERS + source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_64_bit_declarations_match_a_running_program(tmp_path):
    ours, program, output = claims(64), tmp_path / "layout.exe", io.BytesIO()
    prints = "".join(f'printf("%llu\\n", (ULONG64){expression});\n' for expression in ours)
    compile_c(64, f"int main(void) {{\n{prints}}}", "-o", program)
    args = [str(program)]
    assert wine.run_program(Command(args, tmp_path, output, io.BytesIO()), args, {}) == 0
    assert ours == dict(zip(ours, map(int, output.getvalue().split()), strict=True))


def test_32_bit_declarations_pass_static_assertions():
    source = "".join(
        f'_Static_assert({expression} == {value}u, "{expression} is not {value}");\n'
        for expression, value in claims(32).items()
    )
    compile_c(32, source, "-fsyntax-only")


@pytest.mark.parametrize("bits", [64, 32])
def test_structures_that_mingw_lacks_have_their_published_sizes(bits):
    ours = {name: ctypes.sizeof(structs(bits)[name]) for name in STRUCTS_NOT_IN_MINGW}
    assert ours == {name: sizes[bits] for name, sizes in STRUCTS_NOT_IN_MINGW.items()}


@pytest.mark.parametrize("bits", [64, 32])
def test_the_freeze_structure_has_its_published_offsets(bits):
    freeze = structs(bits)["JOBOBJECT_FREEZE_INFORMATION"]
    assert [getattr(freeze, name).offset for name, _ in freeze._fields_] == [0, 4, 5, 6, 8, 12]


def test_constants_that_mingw_lacks_have_their_published_values():
    assert {name: constants()[name] for name in CONSTANTS_NOT_IN_MINGW} == CONSTANTS_NOT_IN_MINGW
