"""The programs that are timed, each with what it must print."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Snippet:
    code: str
    preload: tuple[str, ...]  # what a peer that can preload is given
    output: str


SNIPPETS = {
    "stdlib": Snippet(
        "import json\nprint(json.dumps({'total': sum(range(1000))}))\n",
        preload=("json",),
        output='{"total": 499500}\n',
    ),
    "pandas": Snippet(
        "import numpy as np, pandas as pd\n"
        "df = pd.DataFrame({'k': np.arange(1000) % 7, 'v': np.arange(1000.0)})\n"
        "print(df.groupby('k').v.mean().max())\n",
        preload=("numpy", "pandas"),
        output="502.0\n",
    ),
    "print": Snippet("print(1)\n", preload=(), output="1\n"),
}
