"""What cannot be read of another pod's is that pod's fault, and never an unexpected error."""

import msgspec
import pytest

from quartet_server.wire.errors import ServingError
from quartet_server.wire.frames import message_in
from quartet_server.wire.messages import Reply

UNREADABLE = {
    "cut short": b"\x82\xa4type\xa6Tok",
    "of an unknown type": b"\x81\xa4type\xa3New",
    "not UTF-8": b"\x83\xa4type\xa7Failure\xa6status\x01\xa7message\xa1\xff",
    "nested without end": b"\x81\xa1x" + b"\x91" * 100_000,
}


@pytest.mark.parametrize("how", UNREADABLE)
def test_an_unreadable_message_is_a_502(how):
    with pytest.raises(ServingError, match="cannot be read") as caught:
        message_in(UNREADABLE[how], msgspec.msgpack.Decoder(Reply))
    assert caught.value.status == 502
