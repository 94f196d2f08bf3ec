"""An IPython kernel of this interpreter, driven by jupyter_client."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

_TIMEOUT_S = 120.0


@contextmanager
def kernel(env: Mapping[str, str]) -> Iterator[Callable[[str], str]]:
    """Start a kernel, and give a function that runs code in it and returns what it printed."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="wg-kernel-"))
        manager = KernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # none that the user installed
            transport="ipc",  # Kernels that start together can pick the same TCP port.
            ip=f"{home}/socket",
            connection_file=f"{home}/connection.json",
        )
        manager.start_kernel(
            extra_arguments=["--HistoryManager.enabled=False"],
            env={**env, "IPYTHONDIR": home},
            cwd=home,
            stderr=subprocess.DEVNULL,
        )
        stack.callback(manager.shutdown_kernel, now=True)
        client = manager.blocking_client()
        client.start_channels(stdin=False, hb=False)
        stack.callback(client.stop_channels)
        client.wait_for_ready(_TIMEOUT_S)

        def run(code: str) -> str:
            printed: list[str] = []

            def collect(message: dict[str, Any]) -> None:
                if message["msg_type"] == "stream":
                    printed.append(message["content"]["text"])

            client.execute_interactive(
                code,
                store_history=False,
                allow_stdin=False,
                output_hook=collect,
                timeout=_TIMEOUT_S,
            )
            return "".join(printed)

        yield run
