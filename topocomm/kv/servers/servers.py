"""A worker's requests to all the servers of a list, with their deadlines and heartbeats."""

import time
from collections.abc import Callable, Mapping, Sequence

from topocomm import config
from topocomm.errors import CollectiveTimeoutError, PeerLostError
from topocomm.kv.cluster import Address
from topocomm.kv.servers.channel import Channel, Reply, Sink, in_thread
from topocomm.kv.servers.link import Credentials, Link
from topocomm.kv.servers.messages import ERRORS, HEARTBEAT_SECONDS, BehindError, Header, Message
from topocomm.text import printable

_WARN_AFTER_SECONDS, _LOOK_SECONDS = 10.0, 0.25
_FIRST_CONTACT_HINT = " Check that `topocomm serve` runs there, and that TOPOCOMM_KV_TLS_CA fits its use of TLS."


class Servers:
    def __init__(self, addresses: Sequence[Address], timeout: float, heartbeat: Callable[[], Header]) -> None:
        credentials, self.addresses, self.most_bytes = Credentials.read(), addresses, 2**62
        self._links = [Link(each, credentials) for each in addresses]
        self._channels, self._have_answered = list(map(Channel, self._links)), set[int]()
        self._patience, self._stop = min(10, max(2, timeout / 3 / HEARTBEAT_SECONDS)), Reply()
        self._heart = in_thread(lambda: self._beat(heartbeat))

    def exchange(
        self, requests: Mapping[int, Message], sinks: Mapping[int, Sequence[Sink]], seconds: float
    ) -> dict[int, Header]:
        """Each server's reply. If this is cut short, no request is sent again afterwards."""

        def submit(server: int) -> Reply:
            if (channel := self._channels[server]).is_closed or channel.link is not self._links[server]:
                channel.close()
                channel = self._channels[server] = Channel(self._links[server])
            return channel.submit(requests[server], sinks.get(server, ()), self.most_bytes)

        deadline, warn_at, replies = (now := time.monotonic()) + seconds, now + _WARN_AFTER_SECONDS, {}
        try:
            waiting = {server: submit(server) for server in requests}
            for server in requests:
                while (reply := waiting[server].take(min(_LOOK_SECONDS, deadline - time.monotonic()))) is None:
                    if time.monotonic() >= deadline:
                        self._links[server] = self._links[server].renewed()
                        raise CollectiveTimeoutError(self._silence_of(server, f"within {seconds:g} s."))
                    if time.monotonic() >= warn_at:
                        warn_at, text = deadline, f"for {_WARN_AFTER_SECONDS:g} s. Waiting up to {seconds:g} s."
                        for late in (each for each in waiting if each not in replies and not waiting[each].has_come):
                            config.logger().warning("%s", self._silence_of(late, text))
                    if self._channels[server].link is not self._links[server]:
                        waiting[server] = submit(server)
                replies[server] = reply
                self._have_answered.add(server)
        except BaseException:
            self.end_streams()
            raise
        return replies

    def raise_refusal(self, replies: Mapping[int, Header]) -> None:
        for server, reply in replies.items():
            if name := reply.get("error"):
                kind = PeerLostError if ERRORS[name] is BehindError else ERRORS[name]
                raise kind(f"Server {self.addresses[server]}: {printable(reply['text'])}")

    def end_streams(self) -> None:
        for channel in self._channels:
            channel.close()

    def close(self) -> None:
        self._stop.outcomes.put({})
        self.end_streams()
        self._heart.take(2 + 10 * len(self.addresses))
        self._channels, self._links = [], []

    def _silence_of(self, server: int, how_long: str) -> str:
        hint, problem = _FIRST_CONTACT_HINT * (server not in self._have_answered), self._links[server].problem
        return f"Server {self.addresses[server]} has not answered {how_long}{hint}" + f" ({problem})" * bool(problem)

    def _beat(self, heartbeat: Callable[[], Header]) -> None:
        """Heartbeats show that this worker lives. A connection on which they go unanswered is left for a new one."""
        channels, replies = list(map(Channel, self._links)), dict[int, Reply]()
        missed, patience = [0] * len(channels), [self._patience] * len(channels)
        while self._stop.take(HEARTBEAT_SECONDS) is None:
            for server, channel in enumerate(channels):
                missed[server] = 0 if server not in replies or replies[server].has_come else missed[server] + 1
                if missed[server] >= patience[server]:
                    # A link may only be slow, and a large request must get through in the end.
                    self._links[server], patience[server] = channel.link.renewed(), min(60, 2 * patience[server])
                if channel.link is not self._links[server]:
                    channel.close()
                    channels[server] = Channel(self._links[server])
                elif missed[server]:
                    continue
                missed[server], replies[server] = 0, channels[server].submit(Message(heartbeat()))
        for channel in channels:
            channel.close()
