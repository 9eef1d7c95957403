"""Proxies and certificate authorities."""

import asyncio
import gc
import ssl
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import pytest
import trustme

from bide.models import close_connections
from tests.mock_openai import PATIENCE, MockOpenAI
from tests.models.support import HI, everything_shown, failure

CREDENTIALS, BASIC = "me:p%40ssword", "Basic bWU6cEBzc3dvcmQ="


class Proxy:
    """Relays to loopback ports, and keeps the head of each connection's first request."""

    def __init__(self):
        self.heads = []
        self.refusal = None
        self.tasks = []

    async def serve(self, reader, writer):
        self.tasks.append(asyncio.current_task())
        head = await reader.readuntil(b"\r\n\r\n")
        self.heads.append(head.decode())
        if self.refusal:
            writer.write(self.refusal)
            writer.close()
            return
        method, target, _ = head.decode().split(" ", 2)
        port = urlsplit(f"//{target}" if method == "CONNECT" else target).port
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        if method == "CONNECT":
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            far_writer.write(head)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))


async def relay(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


@pytest.fixture
async def proxy():
    proxy = Proxy()
    async with await asyncio.start_server(proxy.serve, "127.0.0.1", 0) as listener:
        proxy.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield proxy
        await close_connections()
        await asyncio.gather(*proxy.tasks)


@pytest.fixture
def ca_file(tmp_path):
    return tmp_path / "ca.pem"


@pytest.fixture
def secure(ca_file):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with MockOpenAI(default="Hello", tls=context) as mock:
        yield mock


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"])
@pytest.mark.parametrize("scheme", ["http://", ""])
async def test_plain_requests_go_through_the_proxy(server, proxy, monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, f"{scheme}{CREDENTIALS}@{proxy.address}")
    server.add("Hello")
    assert (await server.model().generate(HI)).text == "Hello"
    assert f"Proxy-Authorization: {BASIC}" in proxy.heads[0]


@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"])
async def test_secure_requests_are_tunnelled_and_each_side_sees_only_its_secret(
    secure, ca_file, proxy, monkeypatch, variable
):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    monkeypatch.setenv(variable, f"http://{CREDENTIALS}@{proxy.address}")
    await secure.model(api_key="sk-secret").generate(HI)

    [head], [request] = proxy.heads, secure.requests
    assert head.startswith("CONNECT")
    assert BASIC in head
    assert "sk-secret" not in head
    assert "Proxy-Authorization" not in request.headers


@pytest.mark.parametrize(("variable", "hosts"), [("NO_PROXY", "a.test, 127.0.0.1"), ("no_proxy", "*")])
async def test_no_proxy_bypasses_it(server, proxy, monkeypatch, variable, hosts):
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
    monkeypatch.setenv(variable, hosts)
    server.add("Hello")
    await server.model().generate(HI)
    assert proxy.heads == []


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_refusing_proxy_is_named_without_its_password(server, proxy, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"http://{CREDENTIALS}@{proxy.address}")
    proxy.refusal = b"HTTP/1.1 407 Not p@ssword\r\nContent-Length: 8\r\n\r\np@ssword"
    raised = await failure(server.model(base_url=f"{scheme}://127.0.0.1:{server.port}"))
    assert (raised.status, raised.retryable) == (407, False)
    assert "_PROXY" in str(raised)
    assert "ssword" not in everything_shown(raised)


async def test_a_socks_proxy_is_a_clear_error(server, proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", f"socks5://{CREDENTIALS}@{proxy.address}")
    raised = await failure(server.model())
    assert "ALL_PROXY is no http" in str(raised)
    assert "ssword" not in everything_shown(raised)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
async def test_a_private_authority_is_trusted_once_it_is_named(secure, ca_file, monkeypatch, variable):
    raised = await failure(secure.model())
    assert "SSL_CERT_FILE" in str(raised)
    assert not raised.retryable
    monkeypatch.setenv(variable, str(ca_file))
    assert (await secure.model().generate(HI)).text == "Hello"


def test_a_cancelled_secure_request_leaves_no_socket_waiting_for_the_server(secure, ca_file, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(ca_file))
    released = threading.Event()

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()

        def cancel_and_stay_busy(request):
            loop.call_soon_threadsafe(task.cancel)
            return str(released.wait(PATIENCE))

        secure.add(cancel_and_stay_busy)
        with suppress(asyncio.CancelledError):
            await secure.model().generate(HI)

    asyncio.run(main())
    gc.collect()  # An open socket would warn now, which fails the test.
    released.set()
    assert len(secure.requests) == 1


async def test_a_folder_of_authorities_is_trusted(tmp_path, monkeypatch):
    authority = trustme.CA(organization_name="bide", organization_unit_name="tests")
    # OpenSSL finds a certificate in a folder by the hash of its subject.
    authority.cert_pem.write_to_path(tmp_path / "b460a6e1.0")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with MockOpenAI("Hello", tls=context) as secure:
        assert (await secure.model().generate(HI)).text == "Hello"


async def test_a_missing_authority_file_is_named(secure, tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "gone.pem"))
    assert "REQUESTS_CA_BUNDLE names" in str(await failure(secure.model()))
