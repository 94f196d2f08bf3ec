"""Branching by save and restore, where no fork can carry a workspace."""

import pytest
from support.agents import LANDLOCK, Space, refused, taken
from support.jails import in_modes

THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[600], name='w').start()"


@pytest.fixture
def space(host):
    opened = host.open()
    opened.value("x = [0]; same = x; open('a', 'w').write('0')")
    return opened


def copies(space, **fields):
    reply = taken(space.host.http.post(f"{space.path}/branch", json=fields))
    assert reply["method"] == "copy"
    return reply, [Space(space.host, each["id"]) for each in reply["workspaces"]]


def assert_independent(everyone):
    for mark, each in enumerate(everyone, start=1):
        each.value(f"x.append({mark}); open('a', 'a').write('{mark}')")
    for mark, each in enumerate(everyone, start=1):
        assert each.value("same, open('a').read()") == ([0, mark], f"0{mark}")


def test_a_fork_says_so(space):
    reply = taken(space.try_branch())
    assert (reply["method"], reply["dropped"], reply["reason"]) == ("fork", [], None)


def test_with_an_unknown_thread_the_branches_are_copies_and_the_thread_goes_on(space):
    space.value(THREAD)
    reply, branches = copies(space, count=2)
    assert reply["dropped"] == [] and "thread(s) running (w)" in reply["reason"]
    assert_independent([space, *branches])
    assert [each.value("threading.active_count()") for each in (space, *branches)] == [2, 1, 1]
    assert taken(branches[0].try_branch())["method"] == "fork"
    taken(space.host.http.post(f"{space.path}/rollback", json={"snapshot": reply["snapshot"]}))
    assert space.value("x, open('a').read()") == ([0], "0")


@pytest.mark.slow
def test_branching_again_with_no_change_still_says_copy(space):
    space.value(THREAD)
    copies(space)
    assert_independent([space, *copies(space)[1]])


@in_modes([LANDLOCK], quick=[])
def test_under_landlock_alone_the_branches_are_copies(space):
    reply, branches = copies(space, count=2)
    assert "Branching" in reply["reason"]
    assert_independent([space, *branches])


def test_a_full_stop_in_a_threads_name_stays_out_of_the_fix(space):
    space.value(THREAD.replace("'w'", "'Dr. Who'") + "; numbers = (n for n in range(3))")
    problem = refused(space.try_branch(), 409, "cannot_branch")
    assert "running (Dr. Who)" in problem["detail"]
    assert "For a fork: " in problem["fix"] and "Who" not in problem["fix"]


def test_a_copy_drops_variables_only_if_that_is_allowed(space):
    space.value(f"{THREAD}; numbers = (n for n in range(3))")
    problem = refused(space.try_branch(), 409, "cannot_branch")
    assert problem["dropped"] == ["numbers"] and "allow_dropping" in problem["fix"]
    assert "running (w)" in problem["detail"] and "numbers" in problem["detail"]
    with space.host.service.client.attach(space.id).branch(allow_dropping=True) as branches:
        assert (branches.method, branches.dropped) == ("copy", ["numbers"])
        assert branches[0].execute("x, 'numbers' in globals()").result == "([0], False)"
    assert space.value("next(numbers)") == 0


@pytest.mark.slow
def test_a_value_that_is_saved_and_does_not_load_counts_as_dropped(space):
    space.value(f"""{THREAD}
class Broken:
    def __reduce__(self): return int, ('no number',)
broken = Broken()""")
    before = len(space.host.http.get("/workspaces").json())
    assert "broken" in refused(space.try_branch(), 409, "cannot_branch")["detail"]
    assert len(space.host.http.get("/workspaces").json()) == before
    assert copies(space, allow_dropping=True)[0]["dropped"] == ["broken"]


def test_a_copy_leaves_out_a_running_command_only_if_that_is_allowed(space):
    command = {"command": "sleep 50", "background": True}
    taken(space.host.http.post(f"{space.path}/commands", json=command))
    assert "commands" in refused(space.try_branch(), 409, "cannot_branch")["detail"]
    assert_independent([space, *copies(space, allow_dropping=True)[1]])


@pytest.mark.slow
def test_copies_have_fresh_randomness_unless_it_was_seeded(space):
    draw = "random.random(), own.random(), float(numpy.random.random()), float(rng.random())"
    space.value(f"""{THREAD}
import random, numpy.random
own, rng = random.Random(), numpy.random.default_rng()""")
    _, branches = copies(space, count=2)
    everyone = [space, *branches, branches[0].branch()[1]]
    assert len({number for each in everyone for number in each.value(draw)}) == 16
    space.value(
        "random.seed(1); own.seed(2); numpy.random.seed(3); rng = numpy.random.default_rng(4)"
    )
    _, branches = copies(space, count=2)
    everyone = [space, *branches, branches[0].branch()[1]]
    assert len({each.value(draw) for each in everyone}) == 1
