"""Translates a notebook's `!command`, `%magic` and `name?` into calls on `magics.Magics`.

Each line keeps its number. None of these can begin a line of Python, so valid code is not changed.
"""

from __future__ import annotations

import re

# The builtin that translated code calls.
MAGICS = "__magics__"
# These cell magics only surround their cell, which is then translated as any other.
SURROUNDING = ("time", "capture")

# As text, so that `re` compiles them only in a workspace that needs them.
_SUSPECT = r"(?m)^[ \t]*(?:[!%?]|pip3? )|=[ \t]*[!%]|\?[ \t\r]*$|get_ipython\(\)\."
_CELL = r"(?:[ \t\r]*\n)*[ \t]*%%(\w+)([^\n]*)\n?"
_LINE = r"""(?x)
    (?P<lead> [ \t]* (?: [\w.][\w.,\[\]'" ]* = [ \t]* (?=[!%]) )? )
    (?: (?P<escape> !! | ! | %(?=[A-Za-z]) | (?=pip3?\ +(?:install|list|show|freeze)\b) )
        (?P<rest> (?: \\\r?\n | [^\n] )* )
      | \?{1,2} (?P<before> [\w.]+ ) [ \t\r]* (?=\n|\Z)
      | (?P<after> [\w.]+ ) \?{1,2} [ \t\r]* (?=\n|\Z)
    )
"""
_TOKEN = r"""(?xs)
      \#[^\n]*
    | '''(?:[^\\]|\\.)*?''' | \"\"\"(?:[^\\]|\\.)*?\"\"\"
    | '(?:[^\\'\n]|\\.)*' | "(?:[^\\"\n]|\\.)*"
    | (?P<exported> get_ipython\(\) ) (?=\.(?:run_line_magic|run_cell_magic|system|getoutput)\()
    | \\\r?\n | \w+ | .
"""


def translate(text: str) -> str:
    """Return a call's code as plain Python."""
    if ("!" in text or "%" in text or "?" in text or "ip" in text) and re.search(_SUSPECT, text):
        text = _translate_cell(text)
    if ";" in text.rstrip().rpartition("\n")[2] and _ends_with_semicolon(text):
        return f"{text}\npass"  # so that it has no final value
    return text


def _translate_cell(text: str) -> str:
    if not (cell := re.match(_CELL, text)):
        return _translate_lines(text)
    name, arguments, body = cell[1], cell[2].strip(), text[cell.end() :]
    blank_lines = "\n" * text.count("\n", 0, cell.start(1))
    if name in SURROUNDING:
        return f"{blank_lines}{MAGICS}.surround({name!r}, {arguments!r})\n{_translate_cell(body)}"
    return f"{blank_lines}{MAGICS}.run_cell_magic({name!r}, {arguments!r}, {body!r})"


def _translate_lines(text: str) -> str:
    """Translate each magic that starts a logical line, and so is in no string or brackets."""
    match_line, match_token = re.compile(_LINE).match, re.compile(_TOKEN).match
    pieces = []
    position = depth = 0
    starts_line = True
    while position < len(text):
        if starts_line and (line := match_line(text, position)):
            pieces.append(line["lead"] + _call_for(line) + "\n" * line[0].count("\n"))
            position, starts_line = line.end(), False
            continue
        token = match_token(text, position)
        assert token
        pieces.append(MAGICS if token["exported"] else token[0])
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        position, starts_line = token.end(), token[0] == "\n" and depth <= 0
    return "".join(pieces)


def _call_for(line: re.Match[str]) -> str:
    """Return the Python for one line's magic."""
    if name := line["before"] or line["after"]:
        return f"{MAGICS}.run_line_magic('pinfo', {name!r})"
    rest = re.sub(r"\\\r?\n", " ", line["rest"]).strip()
    if line["escape"] == "%":
        name, *others = rest.split(None, 1)
        arguments = others[0] if others else ""
        return f"{MAGICS}.run_line_magic({name!r}, {arguments!r})"
    keeps_output = line["escape"] == "!!" or "=" in line["lead"]
    return f"{MAGICS}.{'getoutput' if keeps_output else 'system'}({rest!r})"


def _ends_with_semicolon(text: str) -> bool:
    """Return whether the last token other than a comment is a semicolon."""
    tokens = (token[0] for token in re.finditer(_TOKEN, text))
    return [each for each in tokens if each.strip() and each[0] != "#"][-1:] == [";"]
