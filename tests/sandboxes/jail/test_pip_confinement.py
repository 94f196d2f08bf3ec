"""pip's way to the service, in each jail and as each user."""

import pytest
from support.jails import CONFINED, in_modes


@pytest.mark.slow
@in_modes([mode for mode in CONFINED if mode.jail != "auto" and mode.abi != 5])
def test_pip_reaches_the_service_which_takes_no_path_of_the_host(jailed):
    with jailed.service.client.workspace() as workspace:
        said = workspace.execute("%pip install 'leaf @ file:///etc'").stdout
    assert "is not a name with version specifiers" in said
