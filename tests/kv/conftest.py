import secrets

import pytest

from tests.support.servers import running, variables
from topocomm import kv


@pytest.fixture(scope="session")
def shared_servers():
    with running(2) as servers:
        yield variables(servers)


@pytest.fixture
def servers(shared_servers):
    """The variables of two servers that all the tests share, with a namespace of this test's."""
    return shared_servers | {"TOPOCOMM_KV_NAMESPACE": secrets.token_hex(8)}


@pytest.fixture(scope="session")
def create(request):
    """`kv.create`, with the further kind `servers`."""

    def create(kind, **keywords):
        if kind == "servers":
            listed = request.getfixturevalue("shared_servers")["TOPOCOMM_KV_SERVERS"]
            return kv.create("dist_async", servers=listed, **{"namespace": secrets.token_hex(8), **keywords})
        return kv.create(kind, **keywords)

    return create


@pytest.fixture(params=["local", "device", "dist_sync", "dist_async", "servers"])
def store(request, create):
    with create(request.param) as made:
        yield made


@pytest.fixture(params=["shared memory", "servers"])
def env(request):
    """The variables that put the values of `dist_async` in either place."""
    return request.getfixturevalue("servers") if request.param == "servers" else {}
