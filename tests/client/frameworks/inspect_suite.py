"""Inspect's own suite for sandbox providers."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from warmgraph.client.inspect_ai import WarmgraphSandboxEnvironment

NEED_A_SECOND_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_A_SECOND_USER:
        reason = "a workspace has one user"
        request.applymarker(
            pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True)
        )
    environments = await WarmgraphSandboxEnvironment.sample_init("suite", None, {})
    yield environments["default"]
    await WarmgraphSandboxEnvironment.sample_cleanup("suite", None, environments, False)
