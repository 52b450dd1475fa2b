"""Who may use a server, and who can read its traffic."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.namespaces import machines
from tests.support.ranks import alone, raised
from tests.support.servers import Relay, addresses, running
from topocomm import CollectiveTimeoutError, kv
from topocomm.kv.servers import socket_owners

TOKEN = {"TOPOCOMM_KV_TOKEN": "open sésame"}
SECRET = np.frombuffer(b"the weights of a secret model...", np.float32)


def test_a_wrong_token_reads_and_changes_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TOPOCOMM_KV_TOKEN", "right")
    with running(1, state=tmp_path) as servers, kv.create("dist_async", servers=addresses(servers)) as store:
        store.init("w", np.ones(1))
        before = (tmp_path / "0" / "log").read_bytes()
        for token in ("", "wrong", "right2"):
            monkeypatch.setenv("TOPOCOMM_KV_TOKEN", token)
            with pytest.raises(ValueError, match=f"{servers[0].address}.*refuses the token"):
                kv.create("dist_async", servers=addresses(servers), timeout=20)
        assert ((tmp_path / "0" / "log").read_bytes(), store.pull("w")) == (before, 1)
        assert b"right" not in before


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_needs_the_certificate_that_the_workers_trust(monkeypatch, tmp_path):
    for name in ("ours", "other"):
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=topocomm"
        files = ["-keyout", tmp_path / f"{name}.key", "-out", tmp_path / name, "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run([*request.split(), *files], check=True, capture_output=True)
    with running(1, "--tls-cert", tmp_path / "ours", "--tls-key", tmp_path / "ours.key") as servers:
        for authority, error in (("", ValueError), (tmp_path / "other", CollectiveTimeoutError)):
            monkeypatch.setenv("TOPOCOMM_KV_TLS_CA", str(authority))
            with pytest.raises(error, match="TOPOCOMM_KV_TLS_CA"):
                kv.create("dist_async", servers=addresses(servers), timeout=0.5)
        monkeypatch.setenv("TOPOCOMM_KV_TLS_CA", str(tmp_path / "ours"))
        with kv.create("dist_async", servers=addresses(servers)) as store:
            assert store.broadcast("w", np.arange(3.0), np.zeros(3)).tolist() == [0, 1, 2]


def as_another_user(checks_the_server):
    with kv.create("dist_async", namespace="secret") as store:
        store.init("w", SECRET)
    if not checks_the_server:
        socket_owners.of_listeners = lambda *_: set()
    os.setuid(65534)
    return raised(lambda: kv.create("dist_async", namespace="secret", resume=True, timeout=20).close())


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
@pytest.mark.parametrize(
    ("checks_the_server", "token", "text"),
    [(True, {}, "It is another user's"), (False, {}, "admits only its own user"), (True, TOKEN, "nothing")],
)
def test_on_loopback_only_a_token_lets_two_users_share_a_server(checks_the_server, token, text):
    with running(1, env=token) as (server,):
        assert text in alone(as_another_user, checks_the_server, env={"TOPOCOMM_KV_SERVERS": server.address, **token})


def overheard(address):
    with Relay(address) as relay, kv.create("dist_async", servers=[relay.address], timeout=20) as store:
        assert store.broadcast("w", SECRET, 0 * SECRET).tobytes() == SECRET.tobytes()
        return SECRET.tobytes() in relay.seen, b"open s" in relay.seen


def joining(address):
    return raised(lambda: kv.create("dist_async", servers=[address], timeout=20).close())


@contextmanager
def beyond_loopback(*flags):
    """A server on every address of a machine of its own, and that machine."""
    with machines(1) as (host,), running(1, *flags, bind="0.0.0.0:7000", env=TOKEN, prefix=host.prefix):
        yield host


@pytest.mark.parametrize("flags", [(), ("--insecure",)], ids=str)
def test_beyond_loopback_the_token_alone_encrypts_unless_that_is_switched_off(flags):
    with beyond_loopback(*flags) as host:
        assert alone(overheard, "127.0.0.1:7000", env=TOKEN, prefix=host.prefix) == [bool(flags), False]
        for token in ("", "another"):
            error = alone(joining, f"{host.address}:7000", env={"TOPOCOMM_KV_TOKEN": token}, prefix=host.prefix)
            assert error.startswith("ArgumentError: Server 10.213.0.1:7000")
            assert "TOPOCOMM_KV_TOKEN" in error


def test_a_server_that_lacks_the_token_cannot_talk_a_worker_out_of_tls():
    tokenless = "import topocomm.kv.cluster as c; c.Address.is_loopback = True"
    with machines(1) as (host,), running(1, bind=f"{host.address}:7000", prefix=host.prefix, setup=tokenless):
        assert "refuses the token" in alone(joining, f"{host.address}:7000", env=TOKEN, prefix=host.prefix)
