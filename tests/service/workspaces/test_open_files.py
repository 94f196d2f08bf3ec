"""What a pause keeps of the files that a workspace has open."""

import pytest
from support.agents import MODES, taken, woken
from support.jails import in_modes


@in_modes(MODES)
@pytest.mark.parametrize("opener", ["import", "setup"])
def test_a_file_that_is_opened_again_is_written_from_where_calls_left_off(host, opener):
    start = """
files = [open(name, mode) for name, mode in dict(new="w", added="a", both="w+").items()]
def note(text):
    for file in files: print(text, file=file)
note("opened")
"""
    if opener == "setup":
        space = host.open(snapshot=taken(host.http.post("/snapshots", json={"setup": start}))["id"])
    else:
        space = host.open()
        space.value(f"open('start.py', 'w').write({start!r})")
        space.value("from start import note")
    for text in ("the first and longest", "second"):
        space.value(f"note({text!r})")
        woken(space)
    space.value("note('last'); [file.flush() for file in note.__globals__['files']]")
    texts = space.value("[open(name).read() for name in ('new', 'added', 'both')]")
    assert texts == 3 * ["opened\nthe first and longest\nsecond\nlast\n"]


def test_a_pause_flushes_a_file_that_pickling_does_not_reach(host):
    space = host.open()
    space.value("import threading; held = [threading.Lock(), open('log', 'w')]; held[1].write('a')")
    assert woken(space) == ["held"]
    assert space.value("open('log').read()") == "a"


def test_closed_and_compressed_files_do_not_stop_a_pause(host):
    space = host.open()
    space.value("import gzip; other = open('other', 'w')")
    space.value("with gzip.open('a.gz', 'wt') as closed: closed.write('hi')")
    space.value("held = gzip.open('b.gz', 'wt'); detached = open('c', 'w'); detached.detach(); 1")
    assert {"held", "other"} <= set(woken(space))
    assert space.value("gzip.open('a.gz', 'rt').read()") == "hi"


def test_each_of_setups_handles_on_a_file_keeps_its_own_position(host):
    setup = """
import os
with open("rows", "w") as file: file.writelines(f"{n:07}\\n" for n in range(3000))
head, reader, tail = open("rows", "r+"), open("rows", "r+"), open("rows", "a")
reader.readline()
plain = os.open("plain", os.O_WRONLY | os.O_CREAT)
"""
    space = host.open(snapshot=taken(host.http.post("/snapshots", json={"setup": setup}))["id"])
    space.value(
        "[reader.readline() for _ in range(1000)]; tail.write('3000'); os.write(plain, b'a')"
    )
    woken(space)
    assert space.value("[*map(int, reader)] == [*range(1001, 3001)]")
    space.value("head.write('heading'); head.flush(); os.write(plain, b'b')")
    assert space.value("open('rows').readline(), open('plain').read()") == ("heading\n", "ab")
