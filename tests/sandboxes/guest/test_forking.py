"""What a fork would share and must not: randomness, threads, descriptors and mappings."""

import random
import subprocess
import sys

import pytest
from support.jails import JAILS, in_modes

pytestmark = in_modes(JAILS)

DRAWS = {
    "random": ("random", "random.getrandbits(62)"),
    "numpy": ("numpy.random", "numpy.random.randint(2**62)"),
    "numpy generator": ("numpy.random", "numpy.random.default_rng().integers(2**62)"),
    "openssl": ("ssl", "ssl.RAND_bytes(8)"),
    "uuid": ("uuid", "uuid.uuid4()"),
    "tempfile": ("tempfile", "tempfile.mktemp()[-8:]"),
}


@pytest.mark.parametrize("source", DRAWS)
@pytest.mark.parametrize("used_in_setup", [False, True], ids=["preloaded", "used in setup"])
def test_each_child_has_fresh_randomness(jailed, source, used_in_setup):
    module, draw = DRAWS[source]
    setup = f"import {module}; {draw}" if used_in_setup else ""
    snapshot = jailed.snapshot(setup, imports=[module])
    code = f"import {module}; print({draw})"
    assert len({jailed.output(code, snapshot=snapshot) for _ in range(20)}) == 20


@pytest.mark.parametrize(
    ("made", "draw"),
    [
        ("random.Random({})", "g.random()"),
        ("numpy.random.default_rng({})", "g.random()"),
        ("numpy.random.default_rng({})", "g.spawn(1)[0].random()"),
        ("numpy.random.RandomState({})", "g.standard_normal()"),
    ],
)
def test_a_generator_of_setups_is_reseeded_unless_its_seed_was_chosen(jailed, made, draw):
    setup = f"import random, numpy\ngs = [{made.format('')}, {made.format(2**31)}]\n"
    code = f"print(*[{draw} for g in gs])"
    snapshot = jailed.snapshot(setup + code, parent="numpy")
    fresh, kept = zip(
        *(jailed.output(code, snapshot=snapshot).split() for _ in range(4)), strict=True
    )
    assert (len(set(fresh)), len(set(kept))) == (4, 1)


@pytest.mark.parametrize("first", ["", "import random"], ids=["after", "before"])
def test_a_programs_own_forks_draw_apart_whenever_it_imports_random(jailed, first):
    code = f"""
import os
{first}
for _ in range(3):
    if not os.fork():
        import random
        print(random.getrandbits(62), flush=True)
        os._exit(0)
    os.wait()
"""
    assert len(set(jailed.output(code, snapshot="base").split())) == 3


def test_a_seed_given_in_setup_is_kept(jailed):
    snapshot = jailed.snapshot("import random, numpy; random.seed(7); numpy.random.seed(7)")
    derived = jailed.snapshot("MORE = 1", parent=snapshot)
    code = "print(random.random(), numpy.random.randint(10**6))"
    drawn = {jailed.output(code, snapshot=each) for each in [snapshot, derived] * 3}
    assert drawn == {f"{random.Random(7).random()} 585903\n"}


@pytest.mark.parametrize("then", ["", "numpy.random.randn(4999)"])
def test_numpy_seeded_with_no_argument_is_reseeded(jailed, then):
    snapshot = jailed.snapshot(f"import numpy; numpy.random.seed(7); numpy.random.seed(); {then}")
    derived = jailed.snapshot("MORE = 1", parent=snapshot)
    chosen = jailed.snapshot("numpy.random.seed(); numpy.random.seed(7)", parent=snapshot)
    code = "print(numpy.random.randn())"
    assert len({jailed.output(code, snapshot=each) for each in [snapshot, derived] * 3}) == 6
    assert len({jailed.output(code, snapshot=chosen) for _ in range(3)}) == 1


def test_a_seed_given_through_an_imported_name_is_kept(jailed):
    snapshot = jailed.snapshot("from random import seed, random; seed(7)")
    assert jailed.output("print(random())", snapshot=snapshot) == f"{random.Random(7).random()}\n"


def test_seeding_one_generator_leaves_the_other_fresh(jailed):
    snapshot = jailed.snapshot("import random, numpy.random; random.seed(7)")
    code = "print(numpy.random.randint(2**62))"
    assert len({jailed.output(code, snapshot=snapshot) for _ in range(5)}) == 5


def test_children_of_one_parent_share_a_hash_seed(jailed):
    assert len({jailed.output("print(hash('a'))", snapshot="base") for _ in range(4)}) == 1


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_setup_may_show_a_progress_bar_and_so_may_its_children(jailed, module):
    bar = f"from {module} import trange; print(sum(trange(4)))"
    snapshot = jailed.snapshot(bar)
    assert jailed.output(bar, snapshot=jailed.snapshot(bar, parent=snapshot)) == "6\n"


@pytest.mark.parametrize(
    ("setup", "draw"),
    [
        ("import os, random; random.seed(os.urandom(8))", "random.random()"),
        ("import secrets, random; rng = random.Random(secrets.token_hex())", "rng.random()"),
        ("import os, numpy; numpy.random.seed(list(os.urandom(8)))", "numpy.random.random()"),
        (
            "import secrets, numpy; rng = numpy.random.default_rng(secrets.randbits(32))",
            "rng.random()",
        ),
        ("import numpy.random as r; r.seed(7); r.seed(); r.random(100_000)", "r.random()"),
        (
            "import numpy.random as r; old = r.get_state(); r.seed(7); r.set_state(old)",
            "r.random()",
        ),
        ("import numpy.random as r; rng = r.Generator(r.PCG64().jumped())", "rng.random()"),
    ],
)
@pytest.mark.slow
def test_a_seed_that_came_from_the_system_differs_in_each_child(jailed, setup, draw):
    snapshot = jailed.snapshot(setup)
    assert len({jailed.output(f"print({draw})", snapshot=snapshot) for _ in range(3)}) == 3


@pytest.mark.parametrize(
    "setup",
    [
        "r.set_state(r.RandomState(7).get_state()); rng = r",
        "rng = r.default_rng(); rng.bit_generator.state = r.PCG64(7).state",
        "rng = r.Generator(r.PCG64(7).jumped())",
        "import uuid; name = uuid.uuid4(); other = r.default_rng(); rng = r.default_rng(7)",
    ],
)
def test_a_state_that_setup_chose_is_kept_and_forked(jailed, setup):
    setup = f"import numpy.random as r; {setup}"
    snapshot = jailed.service.client.create_snapshot(setup=setup)
    plain = subprocess.check_output([sys.executable, "-c", f"{setup}; print(rng.random())"])
    assert jailed.output("print(rng.random())", snapshot=snapshot["id"]) == plain.decode()
    assert not snapshot["setup_in_each_child"]
