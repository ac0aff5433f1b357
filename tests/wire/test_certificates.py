"""The names and certificates that curl takes are taken, and no others."""

import asyncio
import shutil
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from proxy.config import parse_policy
from tests.support.sockets import ask

CURL = shutil.which("curl")
AUTHORITY = x509.BasicConstraints(ca=True, path_length=None)


@dataclass
class Issued:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @property
    def pem(self):
        return self.certificate.public_bytes(formats.Encoding.PEM)


def issue(*common_names, by=None, names=(), extensions=(), days=(-1, 1)):
    key = ec.generate_private_key(ec.SECP256R1())
    parts = [x509.NameAttribute(NameOID.COMMON_NAME, each) for each in common_names]
    subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Tests"), *parts])
    start, end = (datetime.now(UTC) + timedelta(each) for each in days)
    issuer = by.certificate.subject if by else subject
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), serial, start, end)
    for extension in [*extensions, *([x509.SubjectAlternativeName(names)] if names else [])]:
        builder = builder.add_extension(extension, critical=False)
    return Issued(builder.sign(by.key if by else key, hashes.SHA256()), key)


ROOT = issue("Root", extensions=[AUTHORITY])
MIDDLE = issue("Middle", by=ROOT, extensions=[AUTHORITY])


def leaf(by=MIDDLE, **options):
    return issue("leaf", by=by, names=[x509.DNSName("api.test")], **options)


@pytest.fixture
def verdicts(upstream, proxy, tmp_path):
    """Whether we, and curl if it is installed, take `chain` for `host`."""

    async def judge(host, chain, trusted):
        ca_file, served = tmp_path / "ca.pem", tmp_path / "served.pem"
        ca_file.write_bytes(trusted.pem)
        plain = formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
        served.write_bytes(chain[0].key.private_bytes(*plain) + b"".join(x.pem for x in chain))
        context, asked_for = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
        context.load_cert_chain(served)
        context.sni_callback = lambda _, name, __: asked_for.append(name)
        up = await upstream(ssl=context)
        tls = {"ca_file": str(ca_file), "server_name": host}
        response = await ask((await proxy({"url": up.url, "tls": tls})).port)
        if response.status != 200:
            assert "error=tls_certificate_error" in response.header("proxy-status")
            assert not up.requests
        taken = {"proxy": response.status == 200}
        if CURL:
            curl = await asyncio.create_subprocess_exec(
                *(CURL, "-qso", "/dev/null", "--noproxy", "*", "--cacert", ca_file),
                *("--capath", tmp_path / "none", "--connect-to", f"::127.0.0.1:{up.port}"),
                f"https://{host}/",
            )
            taken["curl"] = {0: True, 60: False}[await curl.wait()]
        assert len(set(asked_for)) == 1
        return taken

    return judge


def alternative(name):
    kind, _, value = name.partition("=")
    if kind == "ip":
        return x509.IPAddress(ip_address(value))
    return x509.UniformResourceIdentifier(value) if kind == "uri" else x509.DNSName(name)


@pytest.mark.parametrize(
    ("host", "names", "taken"),
    [
        ("api.test.", "api.test", True),
        ("api.test", "api.test.", True),
        ("API.test", "api.TEST", True),
        ("my_api.test", "my_api.test", True),
        ("my_api.a.test", "*.a.test", True),
        ("api.my_a.test.", "*.my_a.test", True),
        ("xn--bcher-kva.a.test", "*.a.test", True),
        ("a.test", "*.a.test", False),
        ("a.b.a.test", "*.a.test", False),
        ("api.test", "*.test", False),
        ("api.test", "*.test.", False),
        ("api", "*", False),
        ("api.a.test", "a*.a.test", False),
        ("api.a.test", "api.*.test", False),
        ("api.test", "api.test\0.a.test", False),
        ("api.test", "cn=api.test", True),
        ("api.a.test", "cn=*.a.test", True),
        ("api.test", "cn=api.test uri=spiffe://a/b", True),
        ("api.test", "cn=other.test cn=api.test", True),
        ("api.test", "cn=api.test cn=other.test", False),
        ("api.test", "cn=api.test other.test", False),
        ("api.test", "cn=api.test ip=127.0.0.1", False),
        ("k.test", "cn=\N{KELVIN SIGN}.test", False),
        ("api.test", "", False),
        ("127.0.0.1", "ip=127.0.0.1", True),
        ("[::1]", "ip=127.0.0.1 ip=::1", True),
        ("127.0.0.1", "cn=127.0.0.1", True),
        ("127.0.0.1", "cn=*.0.0.1", False),
        ("127.0.0.1", "cn=127.0.0.1 api.test", False),
        ("127.0.0.1", "127.0.0.1", False),
        ("127.0.0.1", "ip=127.0.0.2 ip=::ffff:127.0.0.1", False),
    ],
)
async def test_names_match_as_they_do_for_curl(verdicts, host, names, taken):
    common = [each[3:] for each in names.split() if each.startswith("cn=")]
    others = [alternative(each) for each in names.split() if not each.startswith("cn=")]
    given = await verdicts(host, [issue(*common, by=ROOT, names=others)], ROOT)
    assert given == dict.fromkeys(given, taken)


LEAF, SELF_SIGNED, NO_AUTHORITY = leaf(), leaf(by=None), issue("Plain", by=ROOT)
OLD_MIDDLE = issue("Old", by=ROOT, extensions=[AUTHORITY], days=(-2, -1))
FOR_CLIENTS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
CHAINS = {
    "the issuing intermediate": ([LEAF], MIDDLE, True),
    "a pinned leaf": ([LEAF, MIDDLE], LEAF, True),
    "a self-signed leaf": ([SELF_SIGNED], SELF_SIGNED, True),
    "a chain out of order": ([LEAF, ROOT, OLD_MIDDLE, MIDDLE], ROOT, True),
    "a missing intermediate": ([LEAF], ROOT, False),
    "another pinned leaf": ([leaf(), MIDDLE], LEAF, False),
    "another intermediate": ([leaf(by=ROOT)], MIDDLE, False),
    "an expired leaf": ([leaf(days=(-2, -1))], MIDDLE, False),
    "an expired pinned leaf": ([expired := leaf(days=(-2, -1))], expired, False),
    "an expired intermediate": ([leaf(by=OLD_MIDDLE)], OLD_MIDDLE, False),
    "an issuer that is no authority": ([leaf(by=NO_AUTHORITY)], NO_AUTHORITY, False),
    "a client's certificate": ([leaf(extensions=[FOR_CLIENTS])], MIDDLE, False),
}


@pytest.mark.parametrize("case", CHAINS)
async def test_chains_are_trusted_as_they_are_by_curl(verdicts, case):
    chain, trusted, taken = CHAINS[case]
    given = await verdicts("api.test", chain, trusted)
    assert given == dict.fromkeys(given, taken)


@pytest.mark.parametrize(
    ("written", "host"),
    [
        ("faß.test", "xn--fa-hia.test"),
        ("my_app.BÜCHER\N{IDEOGRAPHIC FULL STOP}test.", "my_app.xn--bcher-kva.test."),
        ("\N{SNOWMAN}.test", "xn--n3h.test"),
        ("[fe80::1%25eth0]", "fe80::1%eth0"),
    ],
)
def test_a_host_is_spelt_as_curl_spells_it(written, host):
    loaded = parse_policy(f"upstream: https://{written}".encode(), environ={})
    assert loaded.upstreams[0].urls[0].address.host == host
