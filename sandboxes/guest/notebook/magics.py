"""The magics: a method `line_NAME` for each `%NAME`, and `cell_NAME` for each `%%NAME`."""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from io import StringIO
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from ..sessions.transfers import remove_bytecode
from ..snippet import rich_output, script
from . import shell, syntax, timing
from .autoreload import Reloader
from .packages import AddedPackages, pip_launcher
from .sources import SourceFiles

_PROGRAMS = ("ls", "cat", "cp", "mv", "rm", "mkdir", "rmdir")
# They choose how a front end draws or prints, and here that is fixed.
_WITHOUT_EFFECT = ("matplotlib", "config", "xmode", "colors")
_INTERPRETERS = {"bash": "bash", "sh": "sh", "python": sys.executable, "python3": sys.executable}
# A `<` or `>` of a requirement such as `a>=1,<2`, outside any quotes.
_VERSION_BOUND = r"""(?<=[\w,\]])([<>])(?==?\d)(?=[^'"]*(?:(['"])[^'"]*\2[^'"]*)*$)"""
_ESCAPED = r"\\\1"
_FORMS = {
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "svg": "image/svg+xml",
    "javascript": "application/javascript",
}


class UsageError(Exception):
    """A magic does not exist, or cannot take these arguments."""


UsageError.__module__ = "builtins"


class Magics:
    """What translated code calls. The first four methods have the names that IPython's do."""

    def __init__(self, sources: SourceFiles, packages: AddedPackages) -> None:
        self._packages = packages
        self._sources = sources
        self.reloader = Reloader()
        self.until_call_ends = ExitStack()
        self._last_directory = ""

    def system(self, command: str) -> None:
        """Run `!command`. A failure raises nothing, and sets `_exit_code`."""
        _main()["_exit_code"] = shell.run(shell.for_shell(_expand(command)))
        self._packages.refresh()

    def getoutput(self, command: str) -> list[str]:
        """Run `name = !command`, and return its lines."""
        _main()["_exit_code"], lines = shell.output_of(shell.for_shell(_expand(command)))
        return lines

    def run_line_magic(self, name: str, arguments: str) -> Any:
        """Run `%name arguments`, and return its value."""
        if name in _PROGRAMS:
            return self.system(f"{name} {arguments}")
        if name in _WITHOUT_EFFECT:
            return None
        if not hasattr(self, f"line_{name}"):
            raise self._unknown("%", name, "line_", *_PROGRAMS, *_WITHOUT_EFFECT)
        return getattr(self, f"line_{name}")(arguments)

    def run_cell_magic(self, name: str, arguments: str, body: str) -> Any:
        """Run a call that begins with `%%name arguments`, and return its value."""
        if name in _INTERPRETERS:
            program = import_module("shlex").quote(_INTERPRETERS[name])
            return self.cell_script(f"{program} {arguments}", body)
        if name in _FORMS:
            return rich_output.show({"text/plain": body, _FORMS[name]: body})
        if not hasattr(self, f"cell_{name}"):
            raise self._unknown("%%", name, "cell_", *_INTERPRETERS, *_FORMS)
        return getattr(self, f"cell_{name}")(arguments, body)

    def transform_cell(self, text: str, path: str) -> str:
        """Return code as plain Python, for a caller that runs it itself under `path`."""
        python = syntax.translate(text)
        self._sources.add_unsaved(path, python)
        return python

    def surround(self, name: str, arguments: str) -> None:
        """Time the rest of the call, or capture its output."""
        surrounding = timing.timed() if name == "time" else _captured(arguments)
        self.until_call_ends.enter_context(surrounding)

    def _unknown(self, escape: str, name: str, prefix: str, *others: str) -> UsageError:
        methods = [each.removeprefix(prefix) for each in dir(self) if each.startswith(prefix)]
        known = ", ".join(sorted([*methods, *others]))
        return UsageError(f"There is no magic {escape}{name}. There are: {known}.")

    def line_time(self, code: str) -> Any:
        with timing.timed():
            return _evaluate(code)

    def cell_time(self, _: str, body: str) -> Any:
        return self.line_time(body)

    def cell_capture(self, arguments: str, body: str) -> None:
        with _captured(arguments):
            _evaluate(body)

    def line_timeit(self, arguments: str) -> Any:
        return self.cell_timeit(arguments, "")

    def cell_timeit(self, arguments: str, body: str) -> Any:
        """Time the body, with the line as its setup, or else the line. Takes -n, -r, -q and -o."""
        options = {}
        while option := re.match(r"\s*-(?:([nr])\s*(\d+)|([qo]+)(?=\s|$))", arguments):
            letter, number, flags = option.groups()
            options |= {letter: int(number)} if letter else dict.fromkeys(flags, 1)
            arguments = arguments[option.end() :]
        statement, setup = (body, arguments.strip()) if body else (arguments.strip(), "")
        loops, runs = options.get("n", 0), options.get("r") or 7
        figures = timing.repeat(syntax.translate(statement), setup, _visible_names(), loops, runs)
        if "q" not in options:
            print(timing.summary(figures))
        return figures if "o" in options else None

    def line_pip(self, arguments: str) -> None:
        """Run pip. A requirement needs no quotes, though a shell would take `>=` for a file."""
        quoted = import_module("shlex").join([pip_launcher(), "-"])
        self.system(f"{quoted} {re.sub(_VERSION_BOUND, _ESCAPED, arguments)}")

    def line_sx(self, command: str) -> list[str]:
        return self.getoutput(command)

    def cell_script(self, arguments: str, body: str) -> None:
        """Give the body to a program as its input. Raises CalledProcessError if that fails."""
        words = _words(arguments)
        program = [word for word in words if word != "--no-raise-error"]
        if not program:
            raise UsageError("%%script takes a program, as in %%script bash.")
        if (code := shell.run(program, body)) and program == words:
            raise import_module("subprocess").CalledProcessError(code, body)

    def cell_writefile(self, arguments: str, body: str) -> None:
        words = _words(arguments)
        paths = [word for word in words if word not in ("-a", "--append")]
        if len(paths) != 1:
            raise UsageError("%%writefile takes one path, and -a to append.")
        path, appends = os.path.expanduser(paths[0]), paths != words
        if not os.path.exists(path):
            print(f"Writing {path}")
        else:
            print(f"Appending to {path}" if appends else f"Overwriting {path}")
        with open(path, "a" if appends else "w", encoding="utf-8") as file:
            file.write(body if body.endswith("\n") else f"{body}\n")
        remove_bytecode(path)

    cell_file = cell_writefile

    def line_cd(self, arguments: str) -> None:
        words = _words(arguments)
        path = " ".join(word for word in words if word != "-q") or "~"
        before = os.getcwd()
        os.chdir((self._last_directory or before) if path == "-" else os.path.expanduser(path))
        self._last_directory = before
        if "-q" not in words:
            print(os.getcwd())

    def line_pwd(self, _: str) -> str:
        return os.getcwd()

    def line_env(self, arguments: str) -> Any:
        """Return all variables or one, or set one by `NAME=value` or `NAME value`."""
        if not arguments:
            return dict(os.environ)
        name, *value = re.split(r"\s*=\s*|\s+", _expand(arguments), maxsplit=1)
        if value:
            script.set_environment({name: value[0]})
            return print(f"env: {name}={value[0]}")
        if name not in os.environ:
            raise UsageError(f"The environment has no variable {name}.")
        return os.environ[name]

    line_set_env = line_env

    def line_run(self, arguments: str) -> None:
        """Run a file, or with -m a module, and keep its globals. With -i it sees the caller's."""
        words, given = _words(arguments), None
        if words[:1] == ["-i"]:
            words, given = words[1:], _main()
        if words in ([], ["-m"]):
            raise UsageError("%run takes a file, or -m and a module, and then its arguments.")
        runpy = import_module("runpy")
        argv, path = sys.argv[:], sys.path[:]
        try:
            if words[0] == "-m":
                sys.argv[:] = words[1:]
                names = runpy.run_module(words[1], given, "__main__", alter_sys=True)
            else:
                file = words[0]
                if not (file.endswith(".py") or os.path.exists(file)):
                    file += ".py"
                sys.argv[:] = words
                sys.path.insert(0, os.path.dirname(os.path.abspath(file)))
                names = runpy.run_path(file, given, "__main__")
        except SystemExit as request:
            if request.code:
                raise
            return
        finally:
            sys.argv[:], sys.path[:] = argv, path
        _main().update({name: each for name, each in names.items() if not name.startswith("__")})

    def line_who_ls(self, _: str) -> list[str]:
        return sorted(name for name in _main() if not name.startswith("_"))

    def line_who(self, _: str) -> None:
        print("\t".join(self.line_who_ls("")))

    def line_whos(self, _: str) -> None:
        for name in self.line_who_ls(""):
            value = _main()[name]
            print(f"{name:20} {type(value).__name__:12} {' '.join(str(value).split())[:60]}")

    def line_reset(self, _: str) -> None:
        for name in [name for name in _main() if not name.startswith("__")]:
            del _main()[name]

    def line_pinfo(self, name: str) -> None:
        pydoc = import_module("pydoc")
        print(pydoc.render_doc(_evaluate(name), "%s", renderer=pydoc.plaintext))

    def line_load_ext(self, name: str) -> None:
        if name != "autoreload":
            raise UsageError(
                f"The extension {name} needs IPython's shell. Only autoreload is here."
            )

    line_reload_ext = line_load_ext

    def line_autoreload(self, mode: str) -> None:
        if mode in ("", "now"):
            self.reloader.reload_changed()
        else:
            self.reloader.is_on = mode not in ("0", "off")
            self.reloader.note_new_modules()


def _main() -> dict[str, Any]:
    main: ModuleType = sys.modules["__main__"]
    return vars(main)


def _caller() -> FrameType:
    """Return the frame of the code that used the magic."""
    frame = sys._getframe()
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return frame


def _visible_names() -> dict[str, Any]:
    frame = _caller()
    return {**frame.f_globals, **frame.f_locals}


def _expand(arguments: str) -> str:
    return shell.expand(arguments, _visible_names())


def _words(arguments: str) -> list[str]:
    return import_module("shlex").split(_expand(arguments))


def _evaluate(code: str) -> Any:
    """Run code where the magic stands, and return the value of a final expression."""
    frame = _caller()
    names = frame.f_globals if frame.f_locals is frame.f_globals else _visible_names()
    tree = ast.parse(syntax.translate(code), "<magic>")
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return exec(compile(tree, "<magic>", "exec", dont_inherit=True), names)
    exec(compile(ast.Module(tree.body[:-1], []), "<magic>", "exec", dont_inherit=True), names)
    return eval(compile(ast.Expression(last.value), "<magic>", "eval", dont_inherit=True), names)


@contextmanager
def _captured(arguments: str) -> Iterator[None]:
    """Hold back the block's output. The global named in `arguments`, if any, is given it."""
    stdout, stderr, outputs = StringIO(), StringIO(), []
    words = arguments.split()
    with ExitStack() as stack:
        if "--no-stdout" not in words:
            stack.enter_context(redirect_stdout(stdout))
        if "--no-stderr" not in words:
            stack.enter_context(redirect_stderr(stderr))
        if "--no-display" not in words:
            stack.callback(setattr, rich_output, "show", rich_output.show)
            rich_output.show = outputs.append
        yield
    for name in filter(str.isidentifier, words):
        texts = {"stdout": stdout.getvalue(), "stderr": stderr.getvalue()}
        _main()[name] = SimpleNamespace(**texts, outputs=outputs)
