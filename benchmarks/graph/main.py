"""The graph's costs and gains: planning and start-up at scale, and the self-growing tree."""

import argparse

from ..harness.report import machine
from .growth import growth
from .history import history
from .recording import recording
from .scale import planning, start_up

PARTS = ("planning", "start-up", "history", "recording", "growth")


def main(parser: argparse.ArgumentParser) -> None:
    """Run the chosen parts, and print each one's table."""
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--executions", type=int, default=100_000, help="before planning is timed")
    parser.add_argument("--history", type=int, default=1_000_000, help="runs in the long one")
    parser.add_argument("--calls", type=int, default=400, help="to grow the tree, and to time it")
    parser.add_argument("--seed", type=int, default=0, help="of the import sets and their order")
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    options = parser.parse_args()
    if options.quick:
        parts = {
            "planning": lambda: planning((100, 500), 200, calls=50),
            "start-up": lambda: start_up((100, 500)),
            "history": lambda: history((1_000, 5_000)),
            "recording": lambda: recording(1),
            "growth": lambda: growth(3, 12, options.seed),
        }
    else:
        parts = {
            "planning": lambda: planning((100, 10_000), options.executions, calls=400),
            "start-up": lambda: start_up((100, 2_500, 10_000)),
            "history": lambda: history((10_000, options.history)),
            "recording": lambda: recording(8),
            "growth": lambda: growth(30, options.calls, options.seed),
        }
    for name in options.parts:
        print(parts[name](), end="\n\n", flush=True)
    print(machine())
