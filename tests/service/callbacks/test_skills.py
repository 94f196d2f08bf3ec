"""`serve --skills`: folders that are read once, and again when a file changes."""

import json
import os

import pytest
from support.agents import MODES, Host, taken
from support.jails import in_modes
from warmgraph.sandboxes.registry import WarmParentRegistry
from warmgraph.service.callbacks.skills import KIND, Skills

MANIFEST = (
    "---\nname: greet\ndescription: Says héllo\nsince: 2024-01-02\n---\n# Use\n\n---\nRun it.\n"
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "skills/greet/SKILL.md", MANIFEST)
    write(tmp_path / "skills/greet/scripts/run.py", "print('hello')")
    return tmp_path / "skills"


@pytest.fixture
def registry():
    return WarmParentRegistry(8, 1 << 30)


@pytest.fixture
def skills(folder, registry):
    return Skills((folder,), registry)


async def listed(skills):
    return json.loads((await skills.toolset()).json)


async def test_skills_are_parsed_once_and_again_when_a_file_changes(skills, folder, registry):
    first = await skills.toolset()
    os.utime(folder / "greet/SKILL.md")
    assert await skills.toolset() is first
    write(folder / "greet/scripts/run.py", "print('HELLO')")
    assert (second := await skills.toolset()) is not first
    assert [(entry.kind, entry.value) for entry in registry.entries()] == [(KIND, second)]
    (folder / "greet/SKILL.md").unlink()
    assert (await listed(skills))["skills"] == []


async def test_a_manifest_that_is_a_link_is_read_again_when_its_target_changes(skills, folder):
    (folder / "greet/SKILL.md").rename(target := folder / "shared.md")
    (folder / "greet/SKILL.md").symlink_to(target)
    await skills.toolset()
    write(target, MANIFEST.replace("greet", "wave"))
    assert (await listed(skills))["skills"][0]["name"] == "wave"


@pytest.mark.parametrize(
    "saved",
    [
        MANIFEST.replace("\n", "\r\n").encode(),
        MANIFEST.encode("utf-8-sig"),
        MANIFEST.encode("utf-16"),
        f"\n{MANIFEST}".rstrip().encode(),
    ],
    ids=["CRLF", "BOM", "UTF-16", "blank first line"],
)
async def test_a_manifest_reads_the_same_however_an_editor_saved_it(skills, folder, saved):
    expected = (await listed(skills))["skills"]
    write(folder / "greet/SKILL.md", saved)
    assert (await listed(skills))["skills"] == expected


@pytest.mark.parametrize(
    "manifest",
    [
        "no front matter",
        "---\nname: a\n---\n",
        "---\n- a list\n---\n",
        "---\nname: a\ndescription: [b\n---\n",
        "---\nname: &a a\ndescription: *a\n---\n",
        "---\nname: a\ndescription: b\nc: nan\n2024-01-02: d\n---\n",
        "---\nname: a\ndescription: b\nc: !!bool perhaps\n---\n",
        "---\nname: a\ndescription: !!python/name:os.getcwd\n---\n",
        b"---\nname: \xff\n---\n",
        MANIFEST,
    ],
)
async def test_a_malformed_skill_is_named_and_skipped(skills, folder, manifest):
    write(folder / "wrong/SKILL.md", manifest)
    found = await listed(skills)
    assert [each["name"] for each in found["skills"]] == ["greet"]
    assert [each["path"] for each in found["skipped"] if each["reason"]] == [str(folder / "wrong")]


async def test_front_matter_is_read_as_its_author_meant_it(skills, folder):
    front = 'name: a\ndescription: Use when: it is "é"\nversion: 1.10\nsteps: 3\nodd: .nan'
    write(folder / "a/skill.md", f"---\n{front}\n---\n")
    found = (await listed(skills))["skills"][0]
    assert found["description"] == 'Use when: it is "é"'
    assert found["metadata"] == {"version": "1.10", "steps": 3, "odd": ".nan"}


async def test_a_link_to_a_skill_is_named_and_skipped(skills, folder, tmp_path):
    write(tmp_path / "elsewhere/SKILL.md", MANIFEST.replace("greet", "far"))
    (folder / "far").symlink_to(tmp_path / "elsewhere")
    (skipped,) = (await listed(skills))["skipped"]
    assert (skipped["path"], "--skills" in skipped["reason"]) == (str(folder / "far"), True)


@in_modes(MODES, quick=[])
def test_skills_are_listed_and_their_scripts_run_in_guests(new_service, host, mode, folder):
    write(folder / "wrong/SKILL.md", "no front matter")
    flags, variables = mode.choose_rung(folder.parent)
    served = Host(new_service("--skills", folder, *flags, jail=mode.jail, env=variables))
    assert served.run("")["rung"] == mode.rung
    first, again = (taken(served.http.get("/skills")) for _ in range(2))
    assert first == again
    assert first["skills"] == [
        {
            "name": "greet",
            "description": "Says héllo",
            "metadata": {"since": "2024-01-02"},
            "body": "# Use\n\n---\nRun it.",
            "path": str(folder / "greet"),
            "files": ["SKILL.md", "scripts/run.py"],
        }
    ]
    assert served.service.log().count(f"{folder / 'wrong'} is skipped") == 1
    script = f"{folder}/greet/scripts/run.py"
    code = f"import subprocess, sys; subprocess.check_output([sys.executable, '{script}'])"
    assert served.value(code) == served.open().value(code) == b"hello\n"
    assert served.run(f"open('{script}', 'w')")["error"]["type"] in ("OSError", "PermissionError")
