"""deepagents' own suite for sandboxes."""

import pytest
from langchain_tests import integration_tests
from warmgraph.client.deepagents import WarmgraphSandbox


class TestWarmgraphSandbox(integration_tests.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with WarmgraphSandbox() as sandbox:
            yield sandbox
