"""The workspace's side of the smolagents executor.

Only the source of `install` is sent, after that of `values`, so it makes its own imports.
"""

from collections.abc import Callable
from typing import Any

from .values import decode, encode


def install(piece_size: int) -> None:
    """Add `_warmgraph_step` to the built-ins, for the executor to call with each step."""
    import ast
    import builtins
    import itertools
    import json
    import sys
    import traceback
    import unicodedata

    builtin_names = builtins.__dict__
    tickets = itertools.count()

    class FinalAnswer(BaseException):
        pass

    def ask(name: str | None, arguments: Any) -> dict[str, Any]:
        """Send the executor a request in pieces, and return its reply."""
        text = json.dumps([name, arguments])
        ticket = next(tickets)
        starts = iter(range(0, len(text), piece_size))
        pieces = []
        has_more = True
        while has_more:
            end = next(starts, len(text)) + piece_size
            try:
                host = builtin_names["_warmgraph_host"]
                piece, has_more = host(ticket, text[end - piece_size : end], end < len(text))
            except BaseException as error:
                error.__traceback__ = None  # the frames below are not the model's concern
                raise
            pieces.append(piece)
        return json.loads("".join(pieces))

    def tool_proxy(name: str) -> Callable[..., Any]:
        def tool(*args: Any, **kwargs: Any) -> Any:
            reply = ask(name, encode((args, kwargs), or_repr=name == "final_answer"))
            if "stop" in reply:
                raise FinalAnswer
            return decode(reply["value"], or_repr=True)

        tool.__name__ = tool.__qualname__ = name
        return tool

    def evaluate(code: str, file: str, namespace: dict[str, Any]) -> Any:
        """Run a step's code, and return the value of its last expression."""
        code = builtin_names["__magics__"].transform_cell(code, file)
        tree: Any = compile(code, file, "exec", ast.PyCF_ONLY_AST)
        for node in ast.walk(tree):
            if isinstance(node, ast.Try) and node.handlers:  # so that a bare `except:` passes it on
                guard = ast.ExceptHandler(ast.Name("_FinalAnswer", ast.Load()), None, [ast.Raise()])
                node.handlers.insert(0, ast.fix_missing_locations(ast.copy_location(guard, node)))
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        final = compile(ast.Expression(last.value), file, "eval") if last else "None"
        exec(compile(tree, file, "exec"), namespace)
        return eval(final, namespace)

    def clip(text: str) -> str:
        return text if len(text) <= 100_000 else f"{text[:50_000]} … {text[-50_000:]}"

    def for_display(value: Any) -> Any:
        """Return small, plain data as itself, and else its `str`, all that the agent shows."""
        try:
            text = clip(str(value))
        except Exception:  # the step itself has succeeded
            return object.__repr__(value)
        is_plain = value is None or type(value) in (bool, int, float, list, tuple, set, dict)
        if is_plain and len(text) <= 20_000:
            try:
                return encode(ast.literal_eval(text))
            except (ValueError, SyntaxError, TypeError):
                pass
        return text

    def format_error(error: BaseException) -> str:
        """Return an error's traceback without the executor's own frames."""
        waiting: list[Any] = [report := traceback.TracebackException.from_exception(error)]
        for each in waiting:
            each.stack[:] = [frame for frame in each.stack if frame.filename != "<executor>"]
            grouped = getattr(each, "exceptions", None) or ()  # Python 3.10 has no groups
            waiting += filter(None, [each.__cause__, each.__context__, *grouped])
        return clip("".join(report.format()).rstrip())

    def step(code: str, number: int, tools: list[str]) -> None:
        namespace = vars(sys.modules["__main__"])
        final_var = builtin_names["FINAL_VAR"]
        for name, node in ask(None, None).items():
            try:
                namespace[name] = decode(node)
            except Exception as error:
                print(f"The variable {name} could not be set: {error}", file=sys.stderr)
        final_var("has_variables", True)
        # For each step, in case the last one assigned to a tool's name. Python normalises names.
        namespace.update({unicodedata.normalize("NFKC", name): tool_proxy(name) for name in tools})
        try:
            final_var("value", for_display(evaluate(code, f"<step {number}>", namespace)))
        except FinalAnswer:
            pass
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code not in (None, 0):
                final_var("error", format_error(error))

    builtin_names.update(_warmgraph_step=step, _FinalAnswer=FinalAnswer)
