import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.properties import seeded
from warmgraph.sandboxes.guest.system import sockets
from warmgraph.sandboxes.guest.system.frames import Decoder, FrameError, encode

LIMIT = 1 << 20

values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
frames = st.tuples(st.fixed_dictionaries({"op": st.text(), "value": values}), st.binary())


def framed(text):
    return struct.pack("!II", len(text), 0) + text


def decoded(*pieces, limit=LIMIT):
    decoder, found = Decoder(limit), []
    for piece in pieces:
        decoder.feed(piece)
        found += iter(decoder.pop, None)
    return found


@seeded
@given(st.lists(frames, max_size=4), st.integers(1, 50))
def test_frames_survive_however_the_stream_is_cut(sent, size):
    stream = b"".join(encode(*frame) for frame in sent)
    assert decoded(*(stream[at : at + size] for at in range(0, len(stream), size))) == sent


@seeded
@given(frames, st.data())
def test_part_of_a_frame_gives_nothing(frame, data):
    whole = encode(*frame)
    assert decoded(whole[: data.draw(st.integers(0, len(whole) - 1))]) == []


@seeded
@given(frames)
def test_a_frame_over_the_limit_is_refused_at_its_header(frame):
    whole = encode(*frame)
    assert decoded(whole, limit=len(whole) - 8) == [frame]
    with pytest.raises(FrameError):
        decoded(whole[:8], limit=len(whole) - 9)


@seeded
@given(frames, st.integers(0), st.binary(min_size=1, max_size=4))
def test_a_damaged_frame_is_well_formed_or_refused(frame, place, damage):
    stream = bytearray(encode(*frame))
    place %= len(stream)
    stream[place : place + len(damage)] = damage
    try:
        found = decoded(bytes(stream))
    except FrameError:
        return
    assert all(isinstance(message["op"], str) for message, _ in found)


@pytest.mark.parametrize(
    "text",
    [b"", b"[]", b"{}", b'{"op":1}', b'{"op":"a","v":NaN}', b'{"op":"\xff"}', b"[" * 500_000],
    ids=lambda text: repr(text[:20]),
)
def test_what_is_not_an_object_with_an_op_is_refused(text):
    with pytest.raises(FrameError):
        decoded(framed(text))


def test_a_wire_still_knows_its_sender_at_the_end_of_the_stream():
    near, far = map(sockets.Wire, sockets.pair())
    near.identify_sender()
    far.send({"op": "hello"})
    far.close()
    near.receive(take_fds=True)
    assert not near.fill(take_fds=True)
    assert near.sender == os.getpid()
    near.close()
