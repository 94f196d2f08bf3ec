"""The main.py of a run that builds a wheel from the archive in the file `source`.

It runs in a jail, on the guests' interpreter. The service only reads its text.
"""

import json
import os
import shutil
import sys
import zipfile
from importlib import import_module
from operator import attrgetter


def main() -> None:
    """Do the step that standard input names, and leave what it gives in `out`."""
    step = json.load(sys.stdin)
    out = os.path.abspath("out")
    os.mkdir(out)
    shutil.unpack_archive("source", "tree", "zip" if zipfile.is_zipfile("source") else "gztar")
    os.chdir("tree")
    if len(names := os.listdir()) == 1:
        os.chdir(names[0])
    if step["do"] == "read":
        if os.path.exists("pyproject.toml"):
            shutil.copy("pyproject.toml", out)
        return
    sys.path[:1] = map(os.path.abspath, step["backend_path"])
    module, _, attribute = step["backend"].partition(":")
    backend = attrgetter(attribute)(import_module(module)) if attribute else import_module(module)
    if step["do"] == "build":
        backend.build_wheel(out)
    else:
        needs = getattr(backend, "get_requires_for_build_wheel", list)()
        with open(f"{out}/needs", "w") as file:
            file.write("\n".join(needs))


if __name__ == "__main__":
    main()
