"""Tiny packages, made on the spot, so that no test needs a package index."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from uv import find_uv_bin


def build_wheel(folder, name, version, files=None, requires=()):
    """Unless `files` are given, it has one module, `name`, with its `VERSION`."""
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"]
    metadata += [f"Requires-Dist: {requirement}\n" for requirement in requires]
    content = {
        **(files or {f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n"}),
        f"{stem}.dist-info/METADATA": "".join(metadata),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = f"{stem}.dist-info/RECORD"
    content[record] = "".join(f"{path},,\n" for path in [*content, record])
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in content.items():
            archive.writestr(path, text)
    return wheel


def no_index_settings(scratch):
    """Variables that hide this machine's own settings and cache from a service."""
    return {name: "" for name in os.environ if name.startswith("PIP_")} | {
        "PIP_CONFIG_FILE": os.devnull,
        "XDG_CONFIG_HOME": scratch / "config",
        "UV_CACHE_DIR": scratch / "uv-cache",
    }


def only_from(folder):
    """Variables that give a service the wheels in `folder`, and no index."""
    return no_index_settings(folder.parent) | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder}


class Interpreter:
    """A new, empty virtual environment, for `--python`."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self._folder = folder
        self.python = str(Path(folder, "bin", "python"))

    def install(self, name, version, files=None):
        wheel = build_wheel(self._folder / "wheels", name, version, files)
        options = ("--quiet", "--no-index", "--no-cache", "--no-config", "--python", self.python)
        subprocess.run([find_uv_bin(), "pip", "install", *options, wheel], check=True)
