import ipaddress
import ssl
from datetime import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.servers import write


@pytest.fixture
def tls(tmp_path):
    """A server's TLS context, and the path of the certificate that a client has to trust."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    years = datetime(2000, 1, 1), datetime(2200, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *years)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    write(tmp_path, {"cert": certificate.public_bytes(Encoding.PEM), "key": secret})
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    return context, str(tmp_path / "cert")
