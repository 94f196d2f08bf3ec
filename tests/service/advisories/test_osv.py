"""What an OSV record bans, and the files that records come in."""

import json
import random
import zipfile
from datetime import UTC, datetime

import pytest
from packaging.version import Version
from support.osv import affected, record
from warmgraph.client import WarmgraphError
from warmgraph.service.advisories.bans import read_record
from warmgraph.service.advisories.osv import OsvRecord
from warmgraph.service.cli.osv_files import read_records

# In order.
VERSIONS = (
    *("0.dev1", "0.0", "0.9", "1.0.dev1", "1.0a1", "1.0rc1", "1.0", "1.0.post1.dev1", "1.0.post1"),
    *("1.0.1", "1.1rc1", "1.1", "1.1.post2", "1.2", "1.10", "2.0b1", "2", "1!0.5"),
)
GOOD = record(affected("leftpad", "introduced 0", "fixed 1.10"))
GOOD_YAML = """id: x_TEST-1
modified: 2026-01-02T00:00:00Z
withdrawn: null
affected:
- package: {ecosystem: PyPI, name: leftpad}
  ranges:
  - type: ECOSYSTEM
    events: [introduced: 0, fixed: 1.10]
"""


def reading(content):
    return read_record(OsvRecord.model_validate(content), datetime(2026, 6, 1, tzinfo=UTC))


def covered(entry, versions=VERSIONS):
    advisory = reading(record(entry)).advisory
    return [version for version in versions if advisory.covers("p", version)]


def is_affected(version, events, listed):
    """The schema's own evaluation, on events that are in order."""
    version = Version(version)
    limits = [text for kind, text in events if kind == "limit"]
    is_in_range = False
    if not limits or any(text == "*" or version < Version(text) for text in limits):
        for kind, text in events:
            if kind == "introduced" and (text == "0" or version >= Version(text)):
                is_in_range = True
            if kind == "fixed" and version >= Version(text):
                is_in_range = False
            if kind == "last_affected" and version > Version(text):
                is_in_range = False
    return is_in_range or version in map(Version, listed)


def test_bans_match_the_schemas_evaluation_whatever_the_order_of_events():
    chance = random.Random(1)
    for _ in range(500):
        closing = chance.choice(["fixed", "last_affected"])
        points = sorted(chance.sample(VERSIONS, chance.randint(1, 6)), key=Version)
        events = [(chance.choice(["introduced", closing]), point) for point in points]
        if chance.random() < 0.3 or all(kind == closing for kind, _ in events):
            events.insert(0, ("introduced", "0"))
        events += [
            ("limit", each) for each in chance.sample([*VERSIONS, "*"], chance.randint(0, 2))
        ]
        listed = chance.sample(VERSIONS, chance.randint(0, 2))
        expected = [each for each in VERSIONS if is_affected(each, events, listed)]
        shuffled = chance.sample([" ".join(event) for event in events], len(events))
        assert covered(affected("p", *shuffled, versions=listed)) == expected, events


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (["introduced 1.0", "last_affected 1.0"], ["1.0"]),
        (["introduced 1.0", "fixed 1.0.0"], []),
        (["introduced 1.0", "fixed 1.1", "introduced 1.1", "fixed 1.2"], ["1.0", "1.1"]),
    ],
)
def test_events_at_one_version(events, order, expected):
    assert covered(affected("p", *events[::order]), ["0.9", "1.0", "1.1", "1.2"]) == expected


def test_a_local_build_counts_as_its_public_version():
    builds = ["0.9+cpu", "1.0+cpu", "1.1+cpu", "1.2+cpu"]
    assert covered(affected("p", "introduced 1.0", "fixed 1.1"), builds) == ["1.0+cpu"]
    assert covered(affected("p", "introduced 1.0", "last_affected 1.1"), builds) == builds[1:3]
    assert covered(affected("p", versions=["1.0", "1.1+gpu"]), builds) == ["1.0+cpu"]
    patched = affected("p", "introduced 1.0+a", "fixed 1.1+fix")
    assert covered(patched, ["1.0+a", "1.1", "1.1+fix"]) == ["1.0+a", "1.1"]


def test_semver_ranges_keep_their_pre_releases_before_the_release():
    named = affected("p", "introduced 1.0.0-rc.1", "fixed 1.0.1+build.5", kind="SEMVER")
    assert covered(named) == ["1.0rc1", "1.0", "1.0.post1.dev1", "1.0.post1"]
    unnamed = affected("p", "introduced 1.0.0-0", "fixed 1.0.0-7", kind="SEMVER")
    assert covered(unnamed) == ["1.0.dev1", "1.0a1", "1.0rc1"]


def test_only_pypi_packages_are_banned_and_by_their_normal_names():
    commits = ("introduced 0", f"fixed {'a' * 40}")
    found = reading(
        record(
            affected("Left_Pad", *commits, kind="GIT", versions=["v1.0", "0.1dev-r12"]),
            affected("left.pad", "introduced 2", versions=["2.1"]),
            affected("malware", "introduced 0", ecosystem="pip"),
            affected("root-six", "introduced 0", ecosystem="Root:PyPI"),
            affected("zlib", "introduced 0", ecosystem="npm"),
            {"ranges": None, "versions": ["1"]},
        )
    )
    assert found.advisory.bans == [
        "left-pad==1.0",
        "left-pad===0.1dev-r12",
        "left-pad>=2",
        "malware",
    ]
    assert found.warnings == []


@pytest.mark.parametrize(
    ("entry", "warning"),
    [
        (affected("p", "introduced 0", "fixed abc", kind="GIT"), "no version of p"),
        (affected("p", "introduced 0", "fixed next"), "range of p is left out"),
        (affected("p", versions=["<= 1.0"]), "not a version of p"),
        (affected("p>=1", "introduced 0"), "not a package's name"),
    ],
)
def test_what_cannot_be_banned_is_named(entry, warning):
    found = reading(record(entry))
    assert found.advisory.bans == [] and warning in " ".join(found.warnings)


def test_a_withdrawal_counts_from_its_time():
    assert reading(GOOD | {"withdrawn": "2026-05-31T23:59:59.123456789Z"}).advisory.bans == []
    later = reading(GOOD | {"withdrawn": "2026-06-02T00:00:00Z"})
    assert later.advisory.bans and "until it is withdrawn" in later.warnings[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(GOOD, indent=1).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.JSON", json.dumps([GOOD]).encode("utf-16")),
        ("a.json", json.dumps({"vulns": [GOOD | {"details": "More."}]}).encode()),
        ("a.yaml", GOOD_YAML.encode()),
    ],
    ids=["bom and crlf", "utf-16 list", "api reply", "yaml"],
)
def test_a_file_a_folder_and_a_zip_give_the_same_record(name, content, tmp_path):
    files = {f"vulns/{name}": content, "README.md": b"#", ".github/ci.yml": b"on: push"}
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path, data in (files | {f"__MACOSX/._{name}": b"\0"}).items():
            archive.writestr(path, data)
        archive.extractall(tmp_path / "all")
    for path in ("all.zip", "all", f"all/vulns/{name}"):
        (found,) = read_records(str(tmp_path / path))
        assert reading(found).advisory.bans == ["leftpad<=1.10,!=1.10"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "a.json is not JSON"),
        (b"[]", "has no OSV record"),
        (b"PK\3\4", "Cannot read the zip"),
        (json.dumps([GOOD, {"id": "x"}]).encode(), "Record 2 of .* At modified"),
        (json.dumps(GOOD).replace('"1.10"', "1.10").encode(), "events.1.fixed: .* string"),
        (json.dumps(GOOD).replace("fixed", "fix").encode(), "events.1.fix"),
        (json.dumps(GOOD).replace("introduced", "fixed").encode(), 'need an "introduced"'),
    ],
    ids=["empty", "none", "cut zip", "no time", "number", "misspelt", "no start"],
)
def test_a_bad_file_is_named_with_its_fault(content, cause, tmp_path):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(WarmgraphError, match=cause):
        read_records(str(tmp_path / "a.json"))
