"""A private certificate authority, and a server's certificate that it has signed."""

import datetime
import ipaddress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Certificate(NamedTuple):
    authority: Path  # what a client must trust
    public: Path
    private: Path


def certificate(folder, address="127.0.0.1"):
    """Write the files for a server at an IP address, under the names that MinIO looks for."""
    authority_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def signed(name, key, *extensions):
        now = datetime.datetime.now(datetime.UTC)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=authority"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=1),
            not_valid_after=now + datetime.timedelta(days=1),
        )
        # From 3.13 on, Python insists on these two, and on an authority's key usage.
        own = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
        for extension in (own, issuer, *extensions):
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    unused = ["content_commitment", "key_encipherment", "data_encipherment", "key_agreement", "crl_sign"]
    unused += ["digital_signature", "encipher_only", "decipher_only"]
    signs_certificates = x509.KeyUsage(key_cert_sign=True, **dict.fromkeys(unused, False))
    is_authority = x509.BasicConstraints(ca=True, path_length=0)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(address))])

    folder.mkdir(parents=True, exist_ok=True)
    files = Certificate(folder / "authority.crt", folder / "public.crt", folder / "private.key")
    files.authority.write_bytes(signed("authority", authority_key, is_authority, signs_certificates))
    files.public.write_bytes(signed("server", server_key, names))
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    files.private.write_bytes(server_key.private_bytes(*form))
    return files
