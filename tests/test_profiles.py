"""The seccomp and AppArmor profiles in deploy/. Nothing here loads one."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.needs import CHECKOUT, lacking
from warmgraph.sandboxes.container import seccomp_profile

WRITE_IT_AGAIN = (
    "python -c 'from warmgraph.sandboxes.container.seccomp_profile import text; print(text())'"
    " > deploy/seccomp.json"
)


def test_the_seccomp_profile_follows_the_jails_table():
    is_current = (CHECKOUT / "deploy/seccomp.json").read_text().strip() == seccomp_profile.text()
    assert is_current, f"Run: {WRITE_IT_AGAIN}"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["warmgraph", "warmgraph-container"])
def test_an_apparmor_profile_compiles(name):
    # .ci/run only unpacks the package, since installing it would load profiles.
    root = Path("/") if shutil.which("apparmor_parser") else CHECKOUT / ".venv/apparmor"
    parser = shutil.which("apparmor_parser", path=f"{root}/sbin:{root}/usr/sbin")
    if not parser:
        lacking("apparmor_parser is not installed")
    base = root / "etc/apparmor.d"
    text = (CHECKOUT / "deploy/apparmor" / name).read_text()
    if not (base / "abi/4.0").exists():  # an older parser, which can check only the rest
        text = re.sub(r"(?m)^ *userns,$", "", text.replace("abi/4.0", "abi/3.0"))
    options = ["--skip-kernel-load", "--skip-cache", "--config-file", "/dev/null"]
    command = [parser, *options, "--base", base, "-I", base]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
