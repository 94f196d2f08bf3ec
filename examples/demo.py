"""Runs a pandas snippet cold and warm on an embedded service, then fans it out."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from warmgraph.client import Result, WarmgraphError
from warmgraph.service.embedded import embedded_client

T = TypeVar("T")
FAN_OUT = 100
SNIPPET = """\
import numpy as np, pandas as pd
df = pd.DataFrame({'k': np.arange(1000) % 7, 'v': np.arange(1000.0)})
print(df.groupby('k').v.mean().max())
"""


def timed(work: Callable[[], T]) -> tuple[T, float]:
    """Return what `work` returns, and the milliseconds that it took."""
    began = time.perf_counter()
    return work(), (time.perf_counter() - began) * 1000


def main() -> None:
    """Time the snippet in each way, and show how it was routed."""
    print(SNIPPET)
    answer, python_ms = timed(lambda: subprocess.check_output([sys.executable, "-c", SNIPPET]))
    with embedded_client() as wg:

        def run(_: int = 0) -> Result:
            result = wg.execute(SNIPPET)
            if result.stdout_bytes != answer:
                sys.exit(f"The sandbox did not give python's answer: {result}")
            return result

        first, cold_ms = timed(run)
        warm_ms = []
        for _ in range(20):
            time.sleep(0.02)
            warm_ms.append(timed(run)[1])
        with ThreadPoolExecutor(8) as pool:
            _, fan_out_ms = timed(lambda: list(pool.map(run, range(FAN_OUT))))

        print(f"answer                {first.stdout.strip()}")
        print(f"plain python          {python_ms:7.1f} ms")
        print(f"cold, warms a parent  {cold_ms:7.1f} ms")
        print(f"warm, median of 20    {statistics.median(warm_ms):7.1f} ms")
        print(f"{FAN_OUT} at 8 at a time    {fan_out_ms:7.1f} ms")

        plan = wg.plan(SNIPPET)
        print(f"\nroute    {plan['rung']}")
        for rejection in plan["rejected"]:
            print(f"         not {rejection['rung']}: {rejection['reason']}")
        chain = [wg.snapshot(plan["snapshot"]), *wg.lineage(plan["snapshot"])["ancestors"]]
        print("lineage ", " derivedFrom ".join(each["name"] or each["id"] for each in chain))


if __name__ == "__main__":
    try:
        main()
    except WarmgraphError as refusal:
        sys.exit(str(refusal))
