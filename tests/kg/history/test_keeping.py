"""The history on disk: expiry, damage, copies, and a disk that refuses it."""

import os
import resource
import shutil
import time
from contextlib import contextmanager

import pytest
from support.history import execution, exposed, rows_of, serving
from warmgraph.kg import Journal
from warmgraph.kg.core.times import timestamp
from warmgraph.kg.history import journal as journal_module

DAY = 86_400


def record(directory, ids, **options):
    """One service's life, in which these runs happen."""
    journal = Journal(directory, **options)
    for id in ids:
        journal.ended(execution(id, ["six==1.0"]))
    journal.close()
    return journal


def files_of(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def files_cannot_grow_past(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
async def test_old_runs_expire_from_the_journal_and_the_index(indexed, graph, tmp_path):
    directory = tmp_path / "history"
    [old] = record(directory, ["old"]).segments
    journal = Journal(directory, days=10)
    async with serving(graph, journal) as queries:
        journal.ended(execution("new", ["six==1.0"]))
        assert await exposed(queries) == (["new", "old"], [])
        journal.segments[0].written_at -= 9 * DAY
        await queries.history.maintain()
        assert await exposed(queries) == (["new", "old"], [])

        journal.segments[0].written_at -= 3 * DAY
        await queries.history.maintain()
        ids, [warning] = await exposed(queries)
        assert ids == ["new"] and "expired" in warning and not old.path.exists()
        gaps = "SELECT ?why { :history :completeSince ?t ; :gap/:because ?why . :base :id ?id }"
        assert rows_of(await queries.query(gaps)) == [{"why": "they have expired"}]
    journal.close()
    assert [gap.reason for gap in Journal(directory).gaps()] == ["they have expired"]


@pytest.mark.slow
async def test_the_size_limit_frees_the_disk(graph, tmp_path):
    journal = Journal(tmp_path / "history", most_bytes=(limit := 6 << 20))
    async with serving(graph, journal) as queries:
        for number in range(12_000):
            journal.ended(execution(f"{number:024}", ["six==1.0"]))
            if number % 100 == 0:
                journal.flush()
        for _ in range(4):
            await queries.history.maintain()
        assert limit / 3 < sum(map(len, files_of(journal.directory).values())) < limit
        ids, [warning] = await exposed(queries)
        assert "expired" in warning and len(ids) > 1000
        assert sorted(map(int, ids)) == list(range(12_000 - len(ids), 12_000))


async def test_what_the_disk_refuses_is_kept_and_then_a_gap(journal, queries, monkeypatch):
    journal.ended(execution("saved", ["six==1.0"]))
    journal.flush()
    await exposed(queries)  # The worker starts now, so that it does not inherit the limit.
    with files_cannot_grow_past(journal.size + 10):
        journal.ended(execution("held", ["six==1.0", "other==1"]))
        ids, [warning] = await exposed(queries)
    assert ids == ["held", "saved"] and "only in memory: File too large" in warning
    assert await exposed(queries) == (["held", "saved"], [])

    monkeypatch.setattr(journal_module, "_MOST_UNWRITTEN_BYTES", 0)
    with files_cannot_grow_past(journal.size + 10):
        journal.ended(execution("lost", ["six==2.0"]))
        journal.flush()
    journal.ended(execution("later", ["six==2.0"]))
    ids, [warning] = await exposed(queries)
    assert ids == ["later", "held", "saved"] and "writing failed" in warning


async def test_a_damaged_line_is_a_gap_and_a_cut_one_harms_no_other(graph, tmp_path):
    directory = tmp_path / "history"
    [first] = record(directory, "abc").segments
    first.path.write_bytes(first.path.read_bytes().replace(b'"b",', b'"b"\xff'))
    [_, second] = record(directory, "de").segments
    os.truncate(second.path, second.size - 5)
    record(directory, "f")
    async with serving(graph, Journal(directory)) as queries:
        ids, [warning] = await exposed(queries)
    assert ids == list("fdca") and f"{first.path.name} is damaged" in warning


@pytest.mark.slow
async def test_an_index_is_reused_unless_copied_or_damaged(indexed, graph, tmp_path):
    async def ask(directory):
        journal = Journal(directory)
        async with serving(graph, journal) as queries:
            answer = await exposed(queries)
        journal.close()
        return answer

    directory = tmp_path / "history"
    record(directory, "ab")
    assert await ask(directory) == (["b", "a"], [])
    (directory / "index/mark").touch()
    assert await ask(directory) == (["b", "a"], [])
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert await ask(copy) == (["b", "a"], [])
    assert (directory / "index/mark").exists() and not (copy / "index/mark").exists()

    next(directory.glob("index/store/*.sst")).unlink()
    assert await ask(directory) == (["b", "a"], [])  # from the journal
    assert not (directory / "index").exists()


@pytest.mark.slow
async def test_an_embedded_service_reads_the_history_and_leaves_it_alone(indexed, graph, tmp_path):
    directory = tmp_path / "history"
    record(directory, "a")
    journal = Journal(directory)
    async with serving(graph, journal) as queries:
        await exposed(queries)
    journal.close()
    record(directory, "b")
    before = files_of(directory)

    embedded = Journal(tmp_path / "overlay", inherited=directory)
    async with serving(graph, embedded) as queries:
        embedded.ended(execution("c", ["six==1.0"]))
        assert await exposed(queries) == (["c", "b", "a"], [])
        assert any(path.is_symlink() for path in embedded.directory.glob("index/store/*"))
    embedded.expire(time.time() + 1000 * DAY)
    embedded.close()
    assert files_of(directory) == before


async def test_an_embedded_services_runs_are_a_gap_until_they_would_have_expired(graph, tmp_path):
    directory = tmp_path / "history"
    journal = Journal(directory, days=1)
    embedded = Journal(tmp_path / "overlay", inherited=directory)
    assert journal.gaps() == []
    embedded.started(run := execution("unseen", ["six==1.0"]))
    [gap] = journal.gaps()
    assert gap.start <= run.started_at <= gap.end <= time.time()
    journal.ended(execution("seen", ["six==1.0"], run.started_at))
    async with serving(graph, journal) as queries:
        found, [warning] = await exposed(queries)
        assert found == ["seen"] and "an embedded service made runs then" in warning
        assert await exposed(queries, since=timestamp(gap.end + 1)) == ([], [])
    journal.segments[-1].written_at += DAY
    journal.expire(time.time() + 3 * DAY)
    assert [gap.reason for gap in journal.gaps()] == ["they have expired"]
