"""Figures, `display()` and a final expression's own forms, in `outputs`."""

from base64 import b64decode

import pytest
from support.agents import LANDLOCK, LOCAL
from support.differential import in_python, in_service
from support.jails import in_modes

PLT = "import matplotlib.pyplot as plt\ndef new(width): return plt.figure(figsize=(width, 1))\n"
RICH = """
class Rich:
    def __repr__(self): return "rich"
    def _repr_html_(self): print("noise"); return "<b>\\udc80</b>"
    def _repr_png_(self): return b"png"
    def _repr_svg_(self): raise ValueError
"""


def widths(reply):
    """In inches, of each picture."""
    assert reply["status"] == "ok", reply
    pictures = [b64decode(each["image/png"]) for each in reply["outputs"]]
    assert all(each.startswith(b"\x89PNG") for each in pictures)
    return [int.from_bytes(each[16:20]) // 100 for each in pictures]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("new(1); plt.show()", [1]),
        ("new(1); new(2); pass", [1, 2]),
        ("new(1); plt.show(); plt.close(); new(2); plt.show(); plt.close()", [1, 2]),
        ("new(1); plt.show(); new(2); plt.show()", [1, 2]),
        ("new(1); plt.show(); plt.savefig('a.png')", [1]),
        ("new(1); plt.show(); plt.plot([1, 2]); pass", [1, 1]),
        ("figure = new(1); display(figure); figure", [1]),
        ("new(1)", [1]),
        ("new(1); plt.close()", []),
    ],
)
def test_each_figure_comes_back_once(host, code, expected):
    assert widths(host.run(PLT + code)) == expected


@in_modes([LANDLOCK, LOCAL])
@pytest.mark.slow
def test_figures_come_back_in_other_modes(host):
    assert widths(host.run(PLT + "new(1); plt.show(); plt.close(); new(2); pass")) == [1, 2]


@pytest.mark.slow
def test_a_workspace_gives_a_figure_again_only_if_it_changes_or_is_asked_for(host):
    space = host.open(imports=["matplotlib.pyplot"])
    assert widths(space.run(PLT + "figure = new(1); figure.suptitle('first');")) == [1]
    assert widths(space.run("x = 1")) == []
    assert widths(space.run("figure.suptitle('changed'); pass")) == [1]
    assert widths(space.run("new(2); plt.show()")) == [2]
    assert widths(space.run("figure")) == [1]
    assert widths(space.branch()[1].run("figure")) == [1]


def test_a_figure_comes_back_from_a_run_that_failed(host):
    reply = host.run(PLT + "new(1); 1 / 0")
    assert (reply["status"], len(reply["outputs"])) == ("error", 1)


def test_display_and_a_final_expression_give_every_form_that_works(host):
    bundle = {"text/plain": "rich", "text/html": "<b>\udc80</b>", "image/png": "cG5n"}
    reply = host.run(RICH + "display(1, Rich())\nRich()")
    assert reply["outputs"] == [{"text/plain": "1"}, bundle, bundle]


@pytest.mark.parametrize("code", ["print(1)", "[1]", "object()", RICH + "Rich", "'show'"])
def test_a_snippet_that_makes_none_gets_none_and_loads_nothing(host, code):
    reply = host.run(f"import sys\nassert 'matplotlib' not in sys.modules\n{code}", snapshot="base")
    assert (reply["status"], reply["outputs"]) == ("ok", [])


def test_a_reply_is_strict_json_whatever_a_guest_sends(host):
    code = """import os, struct
for op in (b"var", b"output"):
    for blob in (b'{"a": NaN}', b'{"a": 1e999}', b"[" * 5000 + b"]" * 5000, b"\\xff"):
        text = b'{"op": "%s", "name": "v"}' % op
        os.write(63, struct.pack("!II", len(text), len(blob)) + text + blob)
FINAL_VAR("good", 1)
float("nan")"""
    reply = host.run(code)
    assert (reply["vars"], reply["outputs"], reply["result"]) == ({"good": 1}, [], "nan")


@pytest.mark.parametrize(
    "code",
    [
        PLT + "new(1); plt.title('\\u4e2d', family='absent'); plt.show(); print('shown')",
        PLT + "new(1); plt.title('$\\\\broken{$'); plt.show(); new(2); plt.title('\\u4e2d')",
        RICH + "Rich()",
        "import os\nclass Fatal:\n    def _repr_html_(self): os._exit(3)\nFatal()",
    ],
    ids=["warns when drawn", "cannot be drawn", "prints", "exits"],
)
def test_rich_results_change_neither_output_nor_status(host, code, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "matplotlib"
    plain = in_python({"code": code, "env": {"MPLCONFIGDIR": str(cache)}})
    assert in_service(host.service, {"code": code}) == plain


@pytest.mark.parametrize(
    ("code", "is_cut"),
    [
        ("'a' * 99_998", False),
        ("'a' * 99_999", True),
        ("list(range(50_000))", True),
        ("display('a' * 200_000)", True),
        ("raise ValueError('a' * 200_000)", True),
        ("class Big:\n    def _repr_html_(self): return 'a' * (9 << 20)\nBig()", True),
        ("import os\nclass Fatal:\n    def __repr__(self): os._exit(0)\nFatal()", True),
    ],
)
def test_a_value_that_is_cut_or_left_out_sets_truncated(service, code, is_cut):
    assert service.execute(code).truncated is is_cut
    with service.client.workspace() as workspace:
        assert workspace.execute(code).truncated is is_cut
