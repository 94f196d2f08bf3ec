"""What code may do on any CPython, and what ties it to the guests' own. The tables of `demands`."""

import ast
import builtins
import re
import typing
from collections.abc import Collection, Iterator

NATIVE = "NativeRuntime"

BY_MODULE = {
    **dict.fromkeys(("threading", "_thread", "concurrent"), "Threads"),
    **dict.fromkeys(("subprocess", "multiprocessing", "signal", "pty"), "Subprocesses"),
    # These import by names that cannot be read from the code.
    **dict.fromkeys(("importlib", "pkgutil", "runpy", "site"), "ThirdPartyLibraries"),
    # These show the interpreter's own version or build.
    **dict.fromkeys(("platform", "sysconfig", "ast", "dis", "marshal"), NATIVE),
}
BY_NAME = {
    **dict.fromkeys(("to_thread", "run_in_executor"), "Threads"),
    **dict.fromkeys(("create_subprocess_exec", "create_subprocess_shell"), "Subprocesses"),
    "__import__": "ThirdPartyLibraries",
    # Added, dropped, deprecated or changed between the versions that guests may have.
    **dict.fromkeys(("get_event_loop", "utcnow", "utcfromtimestamp", "batched", "locals"), NATIVE),
    **dict.fromkeys(("assertEquals", "assertNotEquals", "assertRegexpMatches"), NATIVE),
}
# For a module that is imported: members that a light rung lacks, or would give another value for.
BY_MEMBER = [
    (module, re.compile(members), capability)
    for module, members, capability in (
        ("os", r"system|popen|fork.*|exec[lv].*|(posix_)?spawn.*", "Subprocesses"),
        ("os", r"kill.*|wait.*|pipe2?|getp+id", "Subprocesses"),
        ("os", r"fstat|lseek", NATIVE),
        ("sys", r"maxsize|getsizeof|platform|(hex)?version.*|executable", NATIVE),
        ("sys", r"(?!exc_)\w+_info|seek", NATIVE),
        ("hashlib", r"pbkdf2_hmac|scrypt", NATIVE),
    )
]
# Likewise, strings that it would take another way: C's long, and glibc's own time formats.
BY_TEXT = [
    (module, re.compile(text))
    for module, text in (
        ("struct", r"\A@?(?=.*[lLnNP])[\d xcbB?hHiIlLqQnNefdspP]+\Z"),
        ("array", r"\A[lL]\Z"),
        ("datetime", r"%[-_^#0]?[klP]"),
        ("time", r"%[-_^#0]?[klP]"),
    )
]
HOST_PATH = re.compile(r"/(s?bin|dev|etc|lib|opt|proc|sandbox|sys|usr|var)(/|$)")
READ_BY_THE_INTERPRETER = re.compile(r"PYTHON.*|LC_.*|LANG|TZ")

_BUILTINS = frozenset(vars(builtins))
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def early_annotation(tree: ast.Module, given: Collection[str]) -> str | None:
    """A name that an annotation uses before it is bound: an error, but not from Python 3.14 on."""
    return next(_early(tree.body, {*given, *_BUILTINS}), None)


def _early(body: list[ast.stmt], bound: set[str]) -> Iterator[str]:
    for statement in body:
        match statement:
            case ast.ImportFrom(module="__future__"):
                if any(alias.name == "annotations" for alias in statement.names):
                    return
            case ast.ImportFrom(module="typing", names=[ast.alias(name="*")]):
                bound.update(typing.__all__)
            case ast.Import(names=names) | ast.ImportFrom(names=names):
                bound.update(alias.asname or alias.name.partition(".")[0] for alias in names)
            case ast.Assign(targets=targets):
                bound.update(each.id for each in targets if isinstance(each, ast.Name))
            case ast.AnnAssign():
                yield from _unbound(statement.annotation, bound)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                for each in ast.walk(statement.args):
                    if isinstance(each, ast.arg):
                        yield from _unbound(each.annotation, bound)
                yield from _unbound(statement.returns, bound)
        for field in ("body", "orelse", "finalbody"):
            if inner := getattr(statement, field, None):
                yield from _early(inner, {*bound})
        if isinstance(statement, (ast.ClassDef, *_FUNCTIONS)):
            bound.add(statement.name)


def _unbound(annotation: ast.expr | None, bound: Collection[str]) -> Iterator[str]:
    for node in ast.walk(annotation) if annotation else ():
        if isinstance(node, ast.Name) and node.id not in bound:
            yield node.id
