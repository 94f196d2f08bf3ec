"""The programs that are timed, each with what it must print."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Snippet:
    """A program to time, and what it must print."""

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
    # The rest are held out: they show whether a gain on those above carries over. Tune on none.
    "linalg": Snippet(
        "import numpy as np\n"
        "a = 2 * np.eye(120) - np.eye(120, k=1) - np.eye(120, k=-1)\n"
        "x = np.linalg.solve(a, np.ones(120))\n"
        "print(f'{x.max():.1f} {np.linalg.det(a):.1f} {np.linalg.eigvalsh(a @ a).max():.2f}')\n",
        preload=("numpy",),
        output="1830.0 121.0 15.99\n",
    ),
    "merge": Snippet(
        "import pandas as pd\n"
        "users = pd.DataFrame({'id': range(200), 'mail': [f' U{n}@Site{n % 3}.test' "
        "for n in range(200)]})\n"
        "orders = pd.DataFrame({'id': [n % 250 for n in range(500)], 'cents': range(500)})\n"
        "both = orders.merge(users, on='id')\n"
        "both['site'] = both.mail.str.strip().str.lower().str.split('@').str[1]\n"
        "print(both.sort_values('cents').tail(2)[['cents', 'site']].to_csv(index=False), end='')\n",
        preload=("numpy", "pandas"),
        output="cents,site\n448,site0.test\n449,site1.test\n",
    ),
}

SNIPPETS["filtered"] = replace(
    SNIPPETS["pandas"],
    code="import warnings\nwarnings.filterwarnings('ignore')\n" + SNIPPETS["pandas"].code,
)

_MIXED = (
    SNIPPETS["pandas"],
    SNIPPETS["merge"],
    Snippet(
        "import pandas as pd\n"
        "s = pd.Series(range(720), index=pd.date_range('2024-01-01', periods=720, freq='h'))\n"
        "print(s.resample('D').max().rolling(3).mean().iloc[-1])\n",
        preload=("numpy", "pandas"),
        output="695.0\n",
    ),
    Snippet(
        "import io, pandas as pd\n"
        "text = 'a,b,v\\n' + ''.join(f'{n % 2},c{n % 3},{n}\\n' for n in range(600))\n"
        "df = pd.read_csv(io.StringIO(text))\n"
        "print(df.pivot_table(index='a', columns='b', values='v', aggfunc='sum').loc[1, 'c2'])\n",
        preload=("numpy", "pandas"),
        output="30200\n",
    ),
    Snippet(
        "import pandas as pd\n"
        "s = pd.Series([None if n % 10 == 5 else n for n in range(400)]).interpolate()\n"
        "bins = pd.cut(s, [-1, 99, 399], labels=['low', 'high'])\n"
        "print(bins.value_counts().to_json(), s.describe()['50%'])\n",
        preload=("numpy", "pandas"),
        output='{"high":300,"low":100} 199.5\n',
    ),
)

WORKLOADS = {name: (snippet,) for name, snippet in SNIPPETS.items()} | {"mixed": _MIXED}
"""What a client runs: one snippet again and again, or several in rotation."""
