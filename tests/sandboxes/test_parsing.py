import gc
import time
from concurrent.futures import ThreadPoolExecutor

from warmgraph.sandboxes.parsing import parse


def test_threads_can_parse_at_once():
    def let_another_run(*_):  # as a finaliser does, in the middle of making a tree
        time.sleep(0.0001)

    sources = [f"x = {'[' * n}{'1, ' * 2000}{']' * n}" for n in range(1, 17)]
    gc.callbacks.append(let_another_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert [len(tree.body) for tree in pool.map(parse, sources)] == [1] * 16
    finally:
        gc.callbacks.remove(let_another_run)
