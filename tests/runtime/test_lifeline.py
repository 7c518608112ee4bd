import socket
import struct

import pytest

from MaxText.runtime.concurrency import threads
from MaxText.runtime.job import lifeline
from tests.support.bucket import free_port


def test_a_death_is_noticed_and_a_life_is_not_taken_for_one():
    line = lifeline.Lifeline(("127.0.0.1", 1))
    watching = threads.start("watching", lifeline.has_died, line.address)
    with pytest.raises(TimeoutError):
        watching.result(0.3)
    line.close()
    assert watching.result(60) is True


def test_a_connection_that_the_network_resets_is_no_death():
    with socket.create_server(("127.0.0.1", 0)) as server:
        watching = threads.start("watching", lifeline.has_died, server.getsockname())
        for _ in range(3):
            with server.accept()[0] as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with server.accept()[0]:
            assert not watching.done()
            server.close()
    assert watching.result(60) is True


def test_a_port_that_was_never_reached_says_nothing():
    assert lifeline.has_died(("127.0.0.1", free_port())) is False
