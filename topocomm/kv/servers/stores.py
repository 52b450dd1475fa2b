"""A server's stores, by their namespaces."""

import secrets
import threading

from topocomm import config
from topocomm.documents import Field
from topocomm.errors import ArgumentError, CheckpointError, PeerLostError, TopocommError
from topocomm.kv.cluster import checked_namespace
from topocomm.kv.servers.log import Folder, Log
from topocomm.kv.servers.messages import Message, refusal
from topocomm.kv.servers.room import Room
from topocomm.kv.servers.roster import LOST
from topocomm.kv.servers.service import Service, Stream

MOST_STORES = 1000


class Stores:
    """Unless it `flushes_writes`, pushes are acknowledged before they are on the disk, and `flush` puts them there."""

    def __init__(self, folder: Folder | None, most_bytes: int, flushes_writes: bool = True) -> None:
        self._folder, self.most_bytes, self._flushes_writes = folder, most_bytes, flushes_writes
        self.room, self._instance, self._adding = Room(), secrets.token_hex(8), threading.Lock()
        self._services: dict[str, Service] = {}
        for log in folder.logs() if folder else ():
            (service := self._new_service(log.namespace, log)).recover()
            if self._services.setdefault(service.namespace, service) is not service:
                raise CheckpointError(f"The state has two logs of the store {service.namespace!r}. Keep one.")

    def answer(self, stream: Stream, request: Message) -> Message:
        field = Field(request.header, "", ArgumentError)
        try:
            if (operation := field["op"].value) == "stores":
                return Message({"stores": [each.summary() for each in self._held()]})
            service = self._services.get(namespace := field["namespace"].text())
            if operation == "status":
                own = {
                    "instance": self._instance,
                    "most_bytes": self.most_bytes,
                    "identity": None,
                    "may_replace": False,
                }
                return Message(own | (service.status() if service else {}))
            if operation == "drop":
                if service:
                    service.drop()
                return Message({})
            if (service := self._for_joining(namespace) if operation == "join" else service) is None:
                raise PeerLostError(LOST)
            if operation == "heartbeat":
                service.note(stream, field)
                return Message({})
            return service.answer(stream, request, field)
        except TopocommError as error:
            return Message(refusal(error))

    def flush(self) -> None:
        for log in filter(None, (each.log for each in self._held())):
            if problem := log.flush(log.written):
                config.logger().warning("%s", problem)

    def _held(self) -> list[Service]:
        return [each for each in list(self._services.values()) if each.identity]

    def _for_joining(self, namespace: str) -> Service:
        with self._adding:
            service = self._services.get(namespace)
            if not (service and service.identity) and len(self._held()) >= MOST_STORES:
                raise ArgumentError(
                    f"It has {MOST_STORES:,} stores, which is the most. Drop some with `topocomm stores`."
                )
            if service is None:
                checked_namespace(namespace, "namespace", is_numbered=True)
                log = self._folder.new_log(namespace) if self._folder else None
                service = self._services[namespace] = self._new_service(namespace, log)
            return service

    def _new_service(self, namespace: str, log: Log | None) -> Service:
        return Service(namespace, log, self.most_bytes, self.room, self._flushes_writes)
