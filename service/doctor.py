"""What `warmgraph doctor` checks. Each problem comes with its fix."""

import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..client.discovery import TOKEN_FILE
from ..kg import RungInfo, shipped_text
from ..sandboxes.host import capacity
from ..sandboxes.protocol import MIB, Check
from .app import Service
from .network.secrets import secret_faults

_ENOUGH_DISK = 1024 * MIB
_ENOUGH_MEMORY = 512 * MIB


async def examine(service: Service) -> list[Check]:
    """Run every check on the host, the rungs and the ontology."""
    await service.editor.reload_if_changed()
    await service.operations.await_probes()
    rungs = service.graph.routes.rungs()
    return [
        _check_warm_fork(service, rungs),
        *map(_check_rung, rungs),
        *service.rungs.checks(),
        _check_ontology(service),
        _check_ontology_additions(service),
        state_directory(service.settings.state_dir),
        _check_disk("temp_directory", Path(tempfile.gettempdir()), "set TMPDIR to another place"),
        _check_memory(service),
    ]


def state_directory(path: Path) -> Check:
    """Check that the state directory can be written, has space, and keeps its token private."""
    name = "state_directory"
    quoted = shlex.quote(str(path))
    there = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not there.is_dir():
        return Check(name, "fail", f"{there} is no directory.", "Give --state-dir another path.")
    if not os.access(there, os.W_OK | os.X_OK):
        fix = f"Run `sudo chown -R $USER {shlex.quote(str(there))}`, or give --state-dir another."
        return Check(name, "fail", f"{there} cannot be written.", fix)
    token = path / TOKEN_FILE
    if token.exists() and token.stat().st_mode & 0o044 and path.stat().st_mode & 0o011:
        detail = f"Other users can read the token in {path}."
        return Check(name, "warn", detail, f"Run `chmod -R go= {quoted}/{TOKEN_FILE}`.")
    return _check_disk(name, there, "give --state-dir another place", shown=path)


def _check_warm_fork(service: Service, rungs: list[RungInfo]) -> Check:
    """Check that at least one rung that forks warm parents is up."""
    warm = [rung for rung in rungs if "WarmForkFanoutCapability" in rung.declared_capabilities]
    up = [rung for rung in warm if rung.enabled and rung.available]
    states = ", ".join(f"{rung.name}: {'up' if rung in up else 'down'}" for rung in warm)
    detail = f"{states or 'The ontology has no warm rung'}. "
    detail += f"Live parents: {len(service.rungs.parents)}."
    if up:
        return Check("warm_fork", "ok", detail)
    fixes = " ".join(f"{rung.name}: {rung.fix}" for rung in warm if rung.enabled and rung.fix)
    enable = "Give :forkserver `:enabled true`, and run `warmgraph ontology apply FILE`."
    return Check("warm_fork", "warn", detail, fixes or enable)


def _check_rung(rung: RungInfo) -> Check:
    name = f"rung_{rung.name}"
    detail = f"{rung.detail.rstrip('.')}."
    if not rung.enabled:
        return Check(name, "ok", "Disabled in the ontology.")
    if not rung.available:
        fix = rung.fix or f"Run `warmgraph warm {rung.name}` to try it again."
        return Check(name, "warn", f"Unavailable: {detail}", fix)
    if unshown := sorted(set(rung.declared_capabilities) - set(rung.capabilities)):
        fix = rung.fix or "See the checks on the jail."
        return Check(name, "warn", f"Available, without {', '.join(unshown)}: {detail}", fix)
    return Check(name, "ok", f"Available: {detail}")


def _check_ontology(service: Service) -> Check:
    path = service.editor.file.path
    ontology = service.graph.ontology
    quoted = shlex.quote(str(path))
    if fault := service.editor.file.fault:
        detail = f"{path} is refused, and the last good one is serving. {fault}"
        return Check("ontology", "fail", detail, f"Run `warmgraph ontology check {quoted}`.")
    if unnamed := [name for name in service.rungs.names if name not in ontology.rungs]:
        detail = f"{path} does not name {', '.join(unnamed)}, and what it does not name stays off."
        fix = "\n".join(["Add these lines to it:", *_turtle_declaring(unnamed)])
        return Check("ontology", "warn", detail, fix)
    if ontology.warnings:
        return Check("ontology", "warn", " ".join(ontology.warnings), f"Correct {path}.")
    if faults := secret_faults(ontology):
        return Check("ontology", "warn", " ".join(faults), "Set each, and restart the service.")
    counts = f"{len(ontology.rungs)} rungs, {len(ontology.policies)} policies"
    return Check("ontology", "ok", f"Valid: {counts}, {len(ontology.snapshots)} snapshots.")


def _check_ontology_additions(service: Service) -> Check:
    """List what the release supplies to an older ontology, and what the ontology goes without."""
    detail = "The ontology takes nothing from a later release."
    if additions := service.graph.ontology.additions:
        detail = (
            f"Added since the release that the ontology was written for: {', '.join(additions)}. "
            "`:thisFile :withholds` leaves one out."
        )
    if omissions := service.graph.ontology.omissions:
        detail += f" The shipped ontology has these, and yours does not: {', '.join(omissions)}."
    return Check("ontology_additions", "ok", detail)


def _turtle_declaring(rungs: list[str]) -> Iterator[str]:
    """Yield the Turtle that declares each rung, from the shipped ontology if it is there."""
    for name in rungs:
        found = re.search(rf"^:{re.escape(name)} a :Rung .*? \.$", shipped_text(), re.M | re.S)
        yield found[0] if found else f':{name} a :Rung ; :name "{name}" ; :rank 50 .'


def _check_disk(name: str, path: Path, elsewhere: str, shown: Path | None = None) -> Check:
    free = shutil.disk_usage(path).free
    detail = f"{shown or path} has {free // MIB} MiB free."
    if free >= _ENOUGH_DISK:
        return Check(name, "ok", detail)
    fix = f"Free some space (`du -xh -d 1 {shlex.quote(str(path))}`), or {elsewhere}."
    return Check(name, "warn" if free > MIB else "fail", detail, fix)


def _check_memory(service: Service) -> Check:
    registry = service.rungs.registry
    held = registry.held_bytes()
    budget = registry.memory_bytes
    free = capacity.available_bytes()
    detail = (
        f"{free // MIB} MiB is available. Parents and workspaces hold {held // MIB} MiB "
        f"of a budget of {budget // MIB}."
    )
    if free < _ENOUGH_MEMORY:
        return Check("memory", "warn", detail, "Run `warmgraph reap`, or give the host more.")
    if held > budget * 0.9:
        fix = "Run `warmgraph reap`, or raise WARMGRAPH_PARENTS_MEMORY_MB."
        return Check("memory", "warn", detail, fix)
    return Check("memory", "ok", detail)
