"""The planner's choice of rung and snapshot, and that `/plan` foretells `/execute`."""

from dataclasses import replace

import pytest
from warmgraph.service.schema.refusals import Refusal


def where(reply):
    return reply["rung"], reply["snapshot"]


async def test_the_live_snapshot_with_the_imports_is_chosen(scripted):
    made = await scripted.snapshot(imports=["wave"])
    await scripted.snapshot(imports=["sched"])
    assert where(await scripted.plan("import wave")) == ("first", made.id)
    assert where(await scripted.execute("import wave")) == ("first", made.id)


async def test_a_snapshot_with_setup_code_is_never_chosen_unasked(scripted):
    made = await scripted.snapshot(imports=["wave"], setup="x = 1")
    assert (await scripted.execute("import wave"))["snapshot"] != made.id


async def test_plan_and_execute_agree_on_a_rung_that_lists_its_modules(scripted):
    listed = replace(scripted.first.shows, modules=frozenset({"json"}))
    scripted.service.health.update({"first": listed})
    for code in ("import json", "try:\n    import wave\nexcept ImportError:\n    pass"):
        assert where(await scripted.plan(code)) == where(await scripted.execute(code))


async def test_a_long_build_is_passed_over_and_only_a_run_starts_it(scripted):
    scripted.first.building = "it is being built"
    plan = await scripted.plan()
    assert [each["rung"] for each in plan["chain"]] == ["second"]
    assert {"rung": "first", "reason": "it is being built"} in plan["rejected"]
    assert (scripted.first.builds_started, scripted.second.parents) == (0, [])
    assert (await scripted.execute())["rung"] == "second"
    assert scripted.first.builds_started == 1


async def test_the_last_rung_is_waited_for(scripted):
    scripted.first.building = scripted.second.building = "it is being built"
    assert (await scripted.plan())["rung"] == (await scripted.execute())["rung"] == "second"


async def test_a_plan_refuses_the_code_that_a_run_would(scripted):
    for ask in (scripted.plan, scripted.execute):
        with pytest.raises(Refusal) as refused:
            await ask("#" * (scripted.service.settings.max_code_bytes + 1))
        assert refused.value.code == "code_too_large"
