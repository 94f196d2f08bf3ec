"""Short ways to read what a service answers."""

import pytest
from warmgraph.client import Refused


def rows(answer):
    """SPARQL results in JSON, as dictionaries of strings."""
    bindings = answer["results"]["bindings"]
    return [{name: cell["value"] for name, cell in row.items()} for row in bindings]


def column(answer, name):
    return [row.get(name) for row in rows(answer)]


def refusal(call, *arguments, **keywords):
    with pytest.raises(Refused) as caught:
        call(*arguments, **keywords)
    return caught.value


def printed(service, *arguments, **options):
    """The output of a `warmgraph` command that must succeed."""
    done = service.cli(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def output(service, code, **fields):
    """The output of a snippet that must succeed."""
    result = service.execute(code, **fields)
    assert result.ok, result.stderr
    return result.stdout.strip()


def add_turtle(service, added, **options):
    return service.client.apply_ontology(service.client.ontology().text + added, **options)


def asking_if_preloaded(module, before=""):
    """Code that runs `before`, imports a module, and prints whether that ran no module's code."""
    return (
        f"{before}\nimport sys\nran = []\n"
        "sys.addaudithook(lambda event, details: event == 'exec' and ran.append(details))\n"
        f"import {module}\nprint(not ran)\n"
    )
