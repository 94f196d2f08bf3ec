"""The links, files, functions, commands and extras that the manual names all exist."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest
import typer.main
from support.manual import BLOCKS, PAGES, anchors_of, blocks_of, page
from support.needs import CHECKOUT
from warmgraph.service.cli.app import app
from warmgraph.service.settings import Settings, variable

LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")
TOP_FOLDERS = "benchmarks|client|deploy|docs|examples|kg|ontology|queries|sandboxes|service|tests"
# A path from the top of the checkout, and perhaps a definition in it: `kg/graph.py::Class.method`.
SOURCE_NAME = re.compile(rf"`((?:{TOP_FOLDERS}|\.ci)/[^`:\s]*)(?:::([\w.]+))?`")
each_page = pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)


def definitions(node, prefix=""):
    """The dotted names of the classes, functions and constants in a module or a class."""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name
        if isinstance(child, ast.ClassDef):
            yield from definitions(child, f"{prefix}{child.name}.")
        if isinstance(child, ast.Assign):
            yield prefix + ast.unparse(child.targets[0])
        if isinstance(child, ast.AnnAssign):
            yield prefix + ast.unparse(child.target)


def missing_from_the_source(text):
    """The paths and `path::definition` names in a text that the checkout does not have."""
    missing = []
    for path, name in SOURCE_NAME.findall(text):
        file = CHECKOUT / path
        if not file.exists():
            missing.append(path)
        elif name and name not in definitions(ast.parse(file.read_text())):
            missing.append(f"{path}::{name}")
    return missing


@each_page
def test_links_lead_somewhere(path):
    for file, anchor in LINK.findall(path.read_text()):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target.read_text()), (file, anchor)


def test_the_index_links_to_every_page():
    linked = {(CHECKOUT / "docs" / file).resolve() for file, _ in LINK.findall(page("index"))}
    assert {path.stem for path in PAGES if path.resolve() not in linked} == {"README", "index"}


@each_page
def test_paths_and_functions_exist(path):
    assert missing_from_the_source(path.read_text()) == []


def test_a_missing_path_or_function_is_noticed():
    file = "tests/support/manual.py"
    text = f"`kg/nothing.py`, `{file}::Block.page`, `{file}::Block.nothing` and `{file}::shell`"
    assert missing_from_the_source(text) == ["kg/nothing.py", f"{file}::Block.nothing"]


@pytest.mark.parametrize("name", ["architecture", "CONTRIBUTING"])
def test_pages_on_the_code_give_every_file_its_whole_path(name):
    """A shorter one would escape the check that it exists."""
    files = re.findall(r"`[^`\s]*\.(?:py|rq|ttl)\b[^`]*`", page(name))
    not_paths = ("`__init__.py`", "`main.py`", "`python main.py`")
    assert [
        each for each in files if not SOURCE_NAME.fullmatch(each) and each not in not_paths
    ] == []


def test_the_architecture_page_names_every_folder_of_source():
    parts = ("client", "kg", "sandboxes", "service")
    packages = [file.parent for part in parts for file in CHECKOUT.glob(f"{part}/**/__init__.py")]
    folders = [f"`{package.relative_to(CHECKOUT)}/" for package in packages]
    text = page("architecture")
    assert [folder for folder in folders if folder not in text] == []


def test_the_tests_that_the_security_page_cites_exist():
    files = list(CHECKOUT.glob("tests/**/test_*.py"))
    known = {file.name for file in files}
    for file in files:
        known.update(re.findall(r"^(?:async )?def (test_\w+)", file.read_text(), re.M))
    cited = set(re.findall(r"`(test_[\w.]+)`", page("security")))
    assert cited and cited - known == set()


@pytest.mark.parametrize(
    "text", ["```\nx\n```", "- a\n  ```sh\n  x\n  ```", "~~~sh\nx\n~~~", "````md\n```\n````"]
)
def test_any_kind_of_fence_is_found(text):
    assert len(list(blocks_of("page", f"{text}\n\nProse.\n\n{text}\n"))) == 2


@pytest.mark.parametrize("block", [each for each in BLOCKS if each.language == "sh"], ids=str)
def test_shell_example_parses_and_names_what_exists(block):
    """This is the only check of those that are not run."""
    script = block.text
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    script = re.sub(r" # .*", "", script)
    known = {"WARMGRAPH_URL", *map(variable, Settings.model_fields)}
    assert set(re.findall(r"WARMGRAPH_\w+", script)) <= known
    for path in re.findall(r" ((?:tests|deploy)/[\w./]+)|^(\.ci/\w+)", script, re.M):
        assert (CHECKOUT / "".join(path)).exists()
    for path in re.findall(r"ARGS=(\S+)", script):
        assert (CHECKOUT / path).exists()
    for argument in re.findall(r"--build-arg (\w+)", script):
        assert re.search(rf"^ARG .*\b{argument}\b", (CHECKOUT / "Dockerfile").read_text(), re.M)
    for packages in re.findall(r"apt install (.*)", script):
        assert set(packages.split()) <= set(
            re.findall(r"[\w-]+", (CHECKOUT / ".ci/run").read_text())
        )
    for line in re.findall(r"^(?:docker exec \S+ |\S+/bin/)?warmgraph (.*)", script, re.M):
        subcommand, *words = line.split()
        command = typer.main.get_command(app).commands[subcommand]
        if words and hasattr(command, "commands"):
            command = command.commands[words[0]]
        flags = {flag for each in command.params for flag in each.opts}
        assert {word for word in words if word.startswith("--")} <= flags


def test_the_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.M))
    listing = [sys.executable, "-m", "benchmarks"]
    listed = subprocess.check_output(listing, cwd=CHECKOUT, text=True)
    targets |= {f"bench-{name}" for name in re.findall(r"^  ([a-z0-9]+)  ", listed, re.M)}
    manual = "".join(path.read_text() for path in PAGES if path.stem != "CHANGELOG")
    named = set(re.findall(r"(?:`|^)make ([\w-]+)(?:`| ARGS| +#|$)", manual, re.M))
    assert "test" in named and named - targets == set()


def test_extras_exist_and_no_index_is_asked_for_warmgraph():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    manual = "".join(path.read_text() for path in PAGES)
    assert re.findall(r"pip install '?warmgraph(?!\S* @ ).*", manual) == []
    named = ",".join(re.findall(r"'\.\[(.*?)\]'", manual)).split(",")
    assert set(named) == set(project["optional-dependencies"])
