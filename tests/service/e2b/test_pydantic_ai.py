"""Pydantic AI's own conformance suite, through its own adapter for E2B."""

import pytest
from pydantic_ai.workspaces import conformance
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("e2b")]


class TestThroughE2b(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def backend(self):
        return E2BSandboxBackend()

    @pytest.fixture
    def fresh_backend(self):
        return E2BSandboxBackend

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        async def destroy(backend):
            await (await backend.get_sandbox()).kill()

        return destroy
