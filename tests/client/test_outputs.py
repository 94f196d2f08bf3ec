"""Rich outputs as text for a model."""

import pytest
from warmgraph.client.outputs import text_of

OBJECT = "<IPython.core.display.HTML object>"


@pytest.mark.parametrize(
    ("forms", "text"),
    [
        ({"text/plain": "x**2", "text/latex": "$x^2$"}, "x**2"),
        ({"text/markdown": "# a"}, "# a"),
        ({"application/json": {"é": 1}}, '{"é": 1}'),
        ({"text/html": "<style>p {}</style><p>a &amp;\nb</p>c"}, "a & b\nc"),
        ({"text/html": "<table><tr><th>a<th>b<tr><td>1<td>2</table>"}, "| a | b\n| 1 | 2"),
        (
            {"text/html": 5, "image/gif": ""},
            "[An output of type image/gif, text/html is not shown.]",
        ),
        ({}, OBJECT),
    ],
)
def test_the_most_useful_form_is_chosen(forms, text):
    assert text_of({"text/plain": OBJECT} | forms) == text


def test_a_chart_that_needs_a_browser_says_so():
    assert "matplotlib" in text_of({"text/plain": "", "application/vnd.plotly.v1+json": {}})
