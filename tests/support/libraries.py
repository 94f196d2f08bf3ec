"""Real libraries that start threads or processes, each with work large enough to need them."""

from typing import NamedTuple

from .needs import CHECKOUT, lacking

# It has what requirements-libraries.txt lists.
_ENVIRONMENT = CHECKOUT / ".venv/libraries"


def python_with_libraries():
    if not (_ENVIRONMENT / ".ready").exists():
        lacking("the libraries are not installed: run `make libraries`")
    return _ENVIRONMENT / "bin/python"


class Use(NamedTuple):
    """`setup` leaves a pool behind. `work` is an expression that hangs if that pool is lost."""

    setup: str
    work: str
    can_fork: bool = True


_TABLE = """
import numpy as np, pandas as pd
pd.DataFrame({'a': np.arange(1_000_000), 'b': np.arange(1_000_000) % 7}).to_parquet(
    't.parquet', row_group_size=50_000)
"""
_SAMPLES = """
import numpy as np
X = np.random.default_rng(0).normal(size=(20_000, 10)); y = (X[:, 0] * X[:, 1] > 0).astype(int)
"""
# Y = X times X, for square matrices of floats.
_MODEL = """
import numpy as np, onnxruntime
def field(number, value):
    if isinstance(value, int):
        return bytes([number << 3, value])
    return bytes([number << 3 | 2, len(value)]) + value
floats = field(2, field(1, field(1, 1)))
node = field(1, b'X') + field(1, b'X') + field(2, b'Y') + field(4, b'MatMul')
graph = field(1, node) + field(2, b'g') + field(11, field(1, b'X') + floats)
graph += field(12, field(1, b'Y') + floats)
open('m.onnx', 'wb').write(field(1, 8) + field(7, graph) + field(8, field(2, 13)))
"""
_INFERENCE = "float(session.run(None, {'X': np.ones((512, 512), 'f')})[0].sum())"

USES = {
    "read_parquet": Use(
        f"{_TABLE}df = pd.read_parquet('t.parquet')",
        "int(df.a.sum()), int(pd.read_parquet('t.parquet').b.sum())",
    ),
    "duckdb": Use(
        """
import duckdb
duckdb.sql('SET threads = 3')
duckdb.sql('CREATE TABLE t AS SELECT range AS a FROM range(2000000)')
own = duckdb.connect('own.duckdb', config={'threads': 4})
own.sql('CREATE TABLE u AS SELECT range AS a FROM range(500000)')
QUERY = "SELECT count(DISTINCT a % 1000), sum(a), current_setting('threads') FROM "
""",
        "duckdb.sql(QUERY + 't').fetchall(), own.sql(QUERY + 'u').fetchall()",
    ),
    "joblib": Use(
        f"""{_SAMPLES}
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier
tree = DecisionTreeClassifier(max_depth=3, random_state=0)
first = cross_val_score(tree, X, y, cv=2, n_jobs=2)
from joblib import Parallel, delayed
""",
        # An array of this size reaches the workers as a mapped file.
        "first.tolist(), Parallel(2)(delayed(len)(X) for _ in range(4))",
    ),
    "lightgbm": Use(
        f"""{_SAMPLES}
import lightgbm
def fit():
    options = dict(num_threads=2, deterministic=True, force_row_wise=True, verbose=-1)
    return lightgbm.train(options, lightgbm.Dataset(X, y), 3)
model = fit()
""",
        "[round(float(each.predict(X).sum()), 3) for each in (model, fit())]",
    ),
    "opencv": Use(
        """
import cv2, numpy as np
cv2.setNumThreads(3)
image = (np.arange(3000 * 3000) % 251).astype('uint8').reshape(3000, 3000)
small = cv2.resize(image, (2000, 2000))
""",
        "int(small.sum()), int(cv2.resize(image, (2500, 2500)).sum()), cv2.getNumThreads()",
    ),
    "openblas": Use(
        """
import numpy as np, threadpoolctl
threadpoolctl.threadpool_limits(2)
a = np.ones((600, 600)); b = a @ a
""",
        "float((a @ b).sum()), threadpoolctl.threadpool_info()[0]['num_threads']",
    ),
    "onnxruntime": Use(
        f"{_MODEL}session = onnxruntime.InferenceSession('m.onnx'); first = {_INFERENCE}",
        f"first, {_INFERENCE}",
    ),
    "multiprocessing": Use(
        """
import multiprocessing
def total():
    with multiprocessing.Pool(2) as pool:
        return sum(pool.map(abs, range(100_000)))
if __name__ == '__main__':
    with multiprocessing.Pool(2) as p:
        first = sum(p.map(abs, range(100_000)))
    done = multiprocessing.Process(target=int); done.start(); done.join()
""",
        "first, total(), p.join(), done.join(), done.exitcode",
    ),
    "sqlite": Use(
        """
import sqlite3
db = sqlite3.connect('a.db')
db.execute('CREATE TABLE t(a)')
db.executemany('INSERT INTO t VALUES (?)', zip(range(100_000))); db.commit()
def changed():
    with db:
        db.execute('UPDATE t SET a = -a'); db.execute('UPDATE t SET a = abs(a)')
    return db.execute('SELECT sum(a) FROM t').fetchall()
""",
        "changed()",
    ),
    "polars": Use(
        """
import polars as pl
df = pl.select(a=pl.int_range(1_000_000)).with_columns(b=pl.col('a') % 7)
""",
        "df.group_by('b').agg(pl.col('a').sum()).sort('b').rows()",
        can_fork=False,
    ),
    "statsmodels": Use(
        f"""{_SAMPLES}
import pandas as pd, statsmodels.formula.api as smf
df = pd.DataFrame({{'x': X[:, 0], 'y': 2 * X[:, 0] + X[:, 1]}})
slope = float(smf.ols('y ~ x', df).fit().params['x'])
""",
        "round(slope, 6), round(float(smf.ols('x ~ y', df).fit().params['y']), 6)",
        can_fork=False,  # it imports polars, if that is installed
    ),
}

# A session with workers of its own, which can be neither forked nor pickled.
THREADED_SESSION = Use(
    f"""{_MODEL}
options = onnxruntime.SessionOptions(); options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession('m.onnx', options)
del options
""",
    _INFERENCE,
    can_fork=False,
)
