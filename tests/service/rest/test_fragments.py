"""Frames that have been cut into fragments are, to the websockets library, the same messages."""

import random

import pytest
from warmgraph.service.rest import fragments
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side


@pytest.mark.parametrize("seed", range(5))
def test_messages_are_unchanged_however_they_arrive(seed, monkeypatch):
    monkeypatch.setattr(fragments, "_FRAGMENT", 1 << 16)
    chance = random.Random(seed)
    sizes = [0, 1, 125, 126, 65_535, 65_536, 65_537, 131_072, 200_001]
    messages = [chance.randbytes(size) for size in chance.sample(sizes, len(sizes))]
    sent = [Frame(Opcode.BINARY, message) for message in messages]
    sent += [Frame(Opcode.BINARY, b"a" * 70_000, fin=False), Frame(Opcode.CONT, b"b" * 70_000)]
    unsent = b"".join(frame.serialize(mask=True) for frame in sent)
    fragmenter = fragments.Fragmenter()
    server = Protocol(Side.SERVER, max_size=None)
    while unsent:
        size = chance.choice([1, 1, 1, 2, 7, 5000, 100_000])
        server.receive_data(fragmenter.feed(unsent[:size]))
        unsent = unsent[size:]
    received = [b""]
    for frame in server.events_received():
        assert len(frame.data) <= 1 << 16
        received[-1] += frame.data
        if frame.fin:
            received.append(b"")
    assert received == [*messages, b"a" * 70_000 + b"b" * 70_000, b""]
