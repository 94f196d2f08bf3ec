"""The `docker` command, for the benchmarks that have it as a peer."""

import subprocess

from .. import BenchmarkError


def run_docker(*arguments: str) -> str:
    """Run `docker`, which must succeed, and return what it printed."""
    ended = subprocess.run(["docker", *arguments], capture_output=True, text=True)
    if ended.returncode:
        raise BenchmarkError(f"docker {arguments[0]} failed: {ended.stderr}")
    return ended.stdout
