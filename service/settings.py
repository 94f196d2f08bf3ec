"""The operator's settings: from flags, then from `WARMGRAPH_*` variables, then these defaults."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from ..client import discovery
from ..sandboxes.protocol import JailChoice, SetupError
from . import logs

SECRET_PREFIX = "WARMGRAPH_SECRET_"  # of the variables that hold destinations' secrets
# Kubernetes sets variables such as these in every pod, for each Service named `warmgraph...`.
_SERVICE_LINK = re.compile(
    r".*_SERVICE_(HOST|PORT)(_\w+)?=.*|.*_PORT_\d+_(TCP|UDP|SCTP)\w*=.*|.*_PORT=(tcp|udp|sctp)://.*"
)


def _split_at(separator: str) -> BeforeValidator:
    """Return a validator that splits a variable's text into a list."""

    def split(value: object) -> object:
        if not isinstance(value, str):
            return value
        return [part.strip() for part in value.split(separator) if part.strip()]

    return BeforeValidator(split)


class Settings(BaseModel):
    """Every setting of a service. docs/reference/settings.md says what each one does."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    host: str = "127.0.0.1"
    port: int = Field(8765, ge=0, le=65535)
    state_dir: Path = Field(default_factory=discovery.state_dir)
    ontology: Path | None = None
    python: str = sys.executable
    mount: Annotated[tuple[Path, ...], _split_at(os.pathsep)] = ()
    helpers: str | None = None
    skills: Annotated[tuple[Path, ...], _split_at(os.pathsep)] = ()
    token: str | None = Field(None, repr=False)
    no_auth: bool = False
    allow_unconfined: bool = False
    log_format: logs.Format = "text"
    log_level: logs.Level = "info"
    audit_log: Path | None = None
    history_days: PositiveFloat = 90
    history_mb: int = Field(10_240, ge=16)

    ray: str | None = None
    ray_label: str | None = Field(None, pattern=r"^[^=]+=")

    jail: JailChoice = "auto"
    landlock_abi: PositiveInt | None = None
    cgroups: bool = True
    share_directories: bool = False

    container_image: str | None = Field(None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._:/@-]*$")
    container_memory_mb: int | None = Field(None, ge=64)
    container_cpus: float | None = Field(None, ge=0.01)
    container_processes: int = Field(4096, ge=32)

    qemu: str = "qemu-system-x86_64"
    qemu_kernel: Path | None = None
    qemu_cpus: int = Field(1, ge=1, le=64)
    qemu_memory_mb: int = Field(1536, ge=256)
    kvm: bool = False
    vm_ahead: int = Field(2, ge=0, le=64)

    packages: bool = True
    package_allow_list: Annotated[tuple[str, ...] | None, _split_at(",")] = None
    grow: bool = True
    prebuild: bool = False

    mcp_run_python: bool = True
    llm_url: str | None = None
    llm_model: str | None = None
    llm_api_key: str | None = Field(None, repr=False)

    max_code_bytes: PositiveInt = 1 << 20
    max_request_bytes: PositiveInt = 64 << 20
    max_buffered_bytes: PositiveInt = 256 << 20
    max_output_bytes: PositiveInt = 4 << 20
    max_fetch_bytes: PositiveInt = 64 << 20
    max_disk_bytes: PositiveInt = 512 << 20
    max_processes: PositiveInt = 256
    max_calls: PositiveInt = 100_000
    max_network_connections: int = Field(64, ge=1, le=256)
    max_network_requests: PositiveInt = 10_000
    max_network_bytes: PositiveInt = 1 << 30
    network_idle_s: PositiveFloat = 120
    max_workspaces: PositiveInt = 256
    max_saved_bytes: PositiveInt = 20 << 30
    max_waiting: int = Field(1000, ge=0)
    max_running: PositiveInt | None = None
    max_parents: PositiveInt | None = None
    parents_memory_mb: PositiveInt | None = None
    setup_timeout_s: PositiveFloat = Field(120, le=600)
    setup_memory_mb: PositiveInt = 4096

    @classmethod
    def load(cls, **flags: Any) -> "Settings":
        """Return the settings, or raise SetupError. A flag that is None or empty was not given."""
        ours = _own_variables()
        variables = {name: ours.get(variable(name), "").strip() for name in cls.model_fields}
        given = {
            name: value
            for name, value in [*variables.items(), *flags.items()]
            if value not in (None, "", [])
        }
        try:
            settings = cls.model_validate(given)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            name = str(error["loc"][0])
            raise SetupError(
                f"The setting {name} cannot be {error['input']!r}: {error['msg']}.",
                f"Correct its flag or {variable(name)}.",
            ) from None
        for path in settings.mount:
            if not path.exists():
                raise SetupError(f"--mount {path} does not exist.", "Correct the path, or drop it.")
        for path in settings.skills:
            if not path.is_dir():
                raise SetupError(f"--skills {path} is not a directory.", "Correct it, or drop it.")
        absolute = {
            "skills": tuple(Path(os.path.abspath(path)) for path in settings.skills),
            "state_dir": settings.state_dir.expanduser().absolute(),
            "mount": tuple(Path(os.path.abspath(path)) for path in settings.mount),
        }
        return settings.model_copy(update=absolute)


def unknown_variables() -> list[str]:
    """Return the `WARMGRAPH_*` variables that are no setting, and so are probably misspelt."""
    known = {variable(name) for name in [*Settings.model_fields, "url"]}
    others = _own_variables().keys() - known
    return sorted(name for name in others if not name.startswith(SECRET_PREFIX))


def _own_variables() -> dict[str, str]:
    """Return the `WARMGRAPH_*` variables, less those that Kubernetes has set."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(variable("")) and not _SERVICE_LINK.fullmatch(f"{name}={value}")
    }


def variable(name: str) -> str:
    """Return the name of a setting's environment variable."""
    return f"WARMGRAPH_{name.upper()}"
