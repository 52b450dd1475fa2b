"""What servers and workers derive from their shared token. The token itself never crosses the network."""

import datetime
import hashlib
import hmac
from functools import cache
from typing import Any, NamedTuple

TOKEN_HEADER, CHALLENGE_HEADER = "authorization", "topocomm-challenge"
# The name in every certificate that comes from a token.
HOST_NAME = "topocomm"


class Certificates(NamedTuple):
    """As PEM. Whoever has the token makes the same authority, so no file has to be handed out."""

    authority: bytes
    server: bytes
    server_key: bytes


def bearer(token: str, is_encrypted: bool) -> str:
    """What admits a worker. One that has been overheard in the clear does not open a server with TLS."""
    return f"Bearer {_derived(token, 'encrypted' if is_encrypted else 'clear').hex()}"


def proof(token: str, challenge: str) -> str:
    """By which a server shows that it has the token, and that it means to do without TLS."""
    return _derived(token, f"without TLS {challenge}").hex()


@cache
def certificates(token: str) -> Certificates:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def name(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    def signed(subject: x509.Name, key: Any, extension: x509.ExtensionType) -> bytes:
        ever = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 12, 31)
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *ever)
        return builder.add_extension(extension, True).sign(root, hashes.SHA256()).public_bytes(pem)

    # 31 bytes are always below the curve's order.
    root = ec.derive_private_key(1 + int.from_bytes(_derived(token, "authority")[:31]), ec.SECP256R1())
    own, issuer, pem = ec.generate_private_key(ec.SECP256R1()), name("topocomm token"), serialization.Encoding.PEM
    return Certificates(
        signed(issuer, root, x509.BasicConstraints(ca=True, path_length=0)),
        signed(name(HOST_NAME), own, x509.SubjectAlternativeName([x509.DNSName(HOST_NAME)])),
        own.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def _derived(token: str, purpose: str) -> bytes:
    return hmac.digest(_stretched(token), purpose.encode(), "sha256")


@cache
def _stretched(token: str) -> bytes:
    """Anyone who can connect can test guesses against the certificate, so each guess is made slow."""
    return hashlib.scrypt(token.encode(errors="surrogateescape"), salt=b"topocomm.kv", n=1 << 14, r=8, p=1)
