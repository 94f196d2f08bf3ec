"""Reading code for hints, and turning it into a file, whatever the text is."""

import subprocess
import sys
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.properties import seeded
from warmgraph.service.planning.scan_imports import scan_imports
from warmgraph.service.schema.requests import ExecuteRequest
from warmgraph.service.schema.text import source_bytes

MIB = 2**20


def filled(start, repeated):
    return start + repeated * ((MIB - len(start.encode())) // len(repeated.encode()))


HOSTILE = {
    "brackets": "(" * (MIB // 2) + ")" * (MIB // 2),
    "brackets after an import": filled("import os\n", "["),
    "open quotes": filled("import os\n", "'\n"),
    "open long string": filled('import os\n"""', '""\\'),
    "backslashes": filled("import os\n'", "\\"),
    "from for ever": filled("import os\n", "from "),
    "blanks": filled("import os\nfrom", " "),
    "one long name": filled("import ", "a."),
    "long package with many names": filled(f"from {'a' * 30_000} import ", "b,"),
    "many imports": "".join(f"import m{n}\n" for n in range(70_000)),
    "null bytes": filled("import os\n", "\0"),
    "slow codec": "# coding: punycode\n#" + "".join(map(chr, range(0x4E00, 0x9E00))) * 15,
}


@pytest.mark.parametrize(
    ("code", "imports"),
    [
        ("import numpy as np, pandas as pd", ["numpy", "pandas"]),
        ("import a.b.c; import a.b.c", ["a.b.c"]),
        ("from a import b as c, d", ["a", "a.b", "a.d"]),
        ("from a import (\n    b,\n    c,\n)", ["a", "a.b", "a.c"]),
        ("from a import *", ["a"]),
        ("def f():\r\n\timport a\r\n", ["a"]),
        ("\ufeffimport é", ["é"]),
        ("from . import a\nfrom .b import c", []),
        ("# import a\n'import b'\n'''\nimport c\n'''\nimport d", ["d"]),
        ("'it\\'s'; reimport = important = 1; import a", ["a"]),
        ("import a\nthis is not Python(", ["a"]),
    ],
)
def test_imports_are_found(code, imports):
    assert scan_imports(code) == imports


PIECES = [
    "import ",
    "from ",
    "a",
    ".",
    ",",
    "(",
    "'",
    '"""',
    "\\",
    "#",
    "\n",
    " as ",
    "\udcff",
    "1",
]


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2)).map("".join))
def test_any_text_gives_only_names_of_modules(code):
    for module in scan_imports(code):
        assert all(part.isidentifier() for part in module.split("."))


@pytest.mark.parametrize("kind", HOSTILE)
def test_hostile_text_costs_little_time_and_memory(kind):
    tracemalloc.start()
    began = time.thread_time()  # its own work, which neither other threads nor load add to
    try:
        imports = scan_imports(HOSTILE[kind])
        source_bytes(HOSTILE[kind])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert time.thread_time() - began < 2
    assert peak < 16 * MIB
    assert len("".join(imports)) < 20_000


def test_many_deep_paths_are_checked_in_little_memory():
    files = {f"{n}/" + "/".join(["d" * 40] * 99): {"text": ""} for n in range(1000)}
    tracemalloc.start()
    try:
        ExecuteRequest.model_validate({"code": "", "files": files})
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


# Python itself takes minutes over some of the others.
@pytest.mark.parametrize(
    "kind",
    ["brackets", "brackets after an import", "open long string", "backslashes", "null bytes"],
)
def test_hostile_text_gets_pythons_own_answer(service, kind, tmp_path):
    (tmp_path / "main.py").write_text(HOSTILE[kind])
    plain = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True)
    result = service.execute(HOSTILE[kind])
    assert result.exit_code == plain.returncode == 1
    assert result.stderr_bytes.splitlines()[-1][:100] == plain.stderr.splitlines()[-1][:100]
    assert service.execute("print(1)").stdout == "1\n"


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252", "utf-8", "shift_jis"])
def test_text_with_a_coding_line_means_what_it_shows(service, encoding):
    code = f"#!/usr/bin/env python\n# -*- coding: {encoding} -*-\nprint('§')"
    assert service.execute(code).stdout == "§\n"
