"""Random calls, branches, pauses, rollbacks and kills, against two plain dictionaries."""

import random
import signal
from copy import deepcopy
from dataclasses import dataclass, field

import pytest
from support.services import RunningService

LOOK = """
import pathlib
FINAL_VAR("variables", {k: v for k, v in globals().items() if k.startswith("v_")})
FINAL_VAR("files", {str(p): p.read_text() for p in pathlib.Path().rglob("*") if p.is_file()})
"""
MOST_WORKSPACES = 4


@dataclass
class Model:
    variables: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)


class World:
    """Does each step to both a real workspace and its model."""

    def __init__(self, service, seed):
        self.service, self.random = service, random.Random(seed)
        self.models = {service.client.workspace().id: Model()}
        self.points = {id: {} for id in self.models}  # those that each descends from

    def step(self, kinds):
        id = self.random.choice(list(self.models))
        self.random.choice(kinds)(self, self.service.client.attach(id), self.models[id])

    def run(self, workspace, code):
        result = workspace.execute(code)
        assert (result.status, result.state_lost, result.dropped) == ("ok", False, []), result
        return result

    def append(self, workspace, model):
        name, value = f"v_{self.random.randrange(3)}", self.random.randrange(1000)
        self.run(workspace, f"globals().setdefault({name!r}, []).append({value})")
        model.variables.setdefault(name, []).append(value)

    def write(self, workspace, model):
        path, text = (
            f"{self.random.choice('ab')}/{self.random.choice('xy')}",
            f"{self.random.random():.5f}",
        )
        workspace.upload(path, text)
        model.files[path] = text

    def remove(self, workspace, model):
        if model.files:
            del model.files[path := self.random.choice(sorted(model.files))]
            self.run(workspace, f"import os; os.remove({path!r})")

    def swap_folders(self, workspace, model):
        self.run(
            workspace,
            "import os\nfor name in 'ab': os.makedirs(name, exist_ok=True)\n"
            "os.rename('a', 'c'); os.rename('b', 'a'); os.rename('c', 'b')",
        )
        other = {"a": "b", "b": "a"}
        model.files = {other[path[0]] + path[1:]: text for path, text in model.files.items()}

    def branch(self, workspace, model):
        branches = workspace.branch()
        self.points[workspace.id][branches.snapshot] = deepcopy(model)
        if len(self.models) == MOST_WORKSPACES:
            return branches[0].close()
        self.models[branches[0].id] = deepcopy(model)
        self.points[branches[0].id] = dict(self.points[workspace.id])

    def roll_back(self, workspace, _):
        if points := list(self.points[workspace.id].items()):
            kept = points[: self.random.randrange(len(points)) + 1]
            workspace.rollback(kept[-1][0])
            self.points[workspace.id], self.models[workspace.id] = dict(kept), deepcopy(kept[-1][1])

    def pause(self, workspace, _):
        workspace.pause()

    def kill(self, workspace, model):
        assert workspace.execute("import os; os.kill(os.getpid(), 9)").state_lost
        model.variables.clear()

    def check(self, workspace, model):
        assert Model(**self.run(workspace, LOOK).vars) == model

    def check_all(self):
        for id, model in self.models.items():
            self.check(self.service.client.attach(id), model)


STEPS = [World.append, World.write] * 2 + [World.remove, World.swap_folders, World.branch]
STEPS += [World.roll_back, World.pause, World.kill, World.check]


def test_random_steps_agree_with_the_model(host):
    world = World(host.service, seed=1)
    for _ in range(60):
        world.step(STEPS)
    world.check_all()


@pytest.mark.slow
def test_random_steps_agree_with_the_model_across_restarts():
    with RunningService() as service:
        world = World(service, seed=2)
        for _ in range(2):
            for _ in range(70):
                world.step(STEPS)
            service.restart(signal.SIGTERM)
            world.check_all()
