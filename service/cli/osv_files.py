"""Reads OSV records from a file, a folder or a zip, in JSON or in YAML."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import yaml
from pydantic import ValidationError

from ...client.errors import WarmgraphError
from ..advisories.osv import OsvRecord
from .inputs import read_bytes

_YAML = (".yaml", ".yml")
_SUFFIXES = (".json", *_YAML)
_NOTHING_APPLIED = "Correct it, or leave it out. Nothing was applied."


def read_records(path: str) -> list[dict[str, Any]]:
    """Return every record under a path, with only the fields that the service reads."""
    records = [record for name, content in _files(path) for record in _parse(name, content)]
    if not records:
        fix = f"Give a record, or a folder or a zip of files that end in {', '.join(_SUFFIXES)}."
        raise WarmgraphError(f"{path} has no OSV record.", fix)
    return records


def _files(path: str) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of records."""
    if (folder := Path(path)).is_dir():
        for file in sorted(folder.rglob("*")):
            if file.is_file() and _may_be_record(file.relative_to(folder)):
                yield str(file), read_bytes(file)
    elif not (content := read_bytes(path)).startswith(b"PK"):
        yield path, content
    else:
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                for member in archive.infolist():
                    if not member.is_dir() and _may_be_record(PurePath(member.filename)):
                        yield f"{path}/{member.filename}", archive.read(member)
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as cause:
            raise WarmgraphError(
                f"Cannot read the zip {path}: {cause}.", "Fetch it again."
            ) from None


def _may_be_record(path: PurePath) -> bool:
    """Return whether a path has a record's suffix, and is not hidden as `.git` and `._x` are."""
    is_hidden = any(part.startswith(".") for part in path.parts)
    return path.suffix.lower() in _SUFFIXES and not is_hidden


def _parse(name: str, content: bytes) -> Iterator[dict[str, Any]]:
    """Yield a file's records. It has one, a list, or a reply of OSV's API with its `vulns`."""
    is_yaml = name.lower().endswith(_YAML)
    try:
        parsed = yaml.load(content, _TextLoader) if is_yaml else json.loads(content)
    except (ValueError, yaml.YAMLError, RecursionError) as cause:
        detail = f"{name} is not {'YAML' if is_yaml else 'JSON'}: {' '.join(str(cause).split())}."
        raise WarmgraphError(detail, _NOTHING_APPLIED) from None
    if isinstance(parsed, dict) and "vulns" in parsed:
        parsed = parsed["vulns"]
    for number, each in enumerate(parsed if isinstance(parsed, list) else [parsed], 1):
        try:
            yield OsvRecord.model_validate(each).model_dump(exclude_defaults=True)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            which = f"Record {number} of {name}" if isinstance(parsed, list) else name
            field = ".".join(map(str, error["loc"])) or "the whole"
            cause = error["msg"].removeprefix("Value error, ")
            detail = f"{which} is not an OSV record. At {field}: {cause}."
            raise WarmgraphError(detail, _NOTHING_APPLIED) from None


class _TextLoader(yaml.CSafeLoader):
    """Reads every plain value but null as text, so that the version 1.10 does not become 1.1."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
