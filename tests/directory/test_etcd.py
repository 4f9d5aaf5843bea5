"""A real etcd that demands TLS and a login, or has no gateway."""

import pytest

import tensorferry as ferry
from tensorferry._directory import Entry, EtcdDirectory, Login, Tls
from tests.support import PATIENCE
from tests.support.etcd import LOGIN, certificate, configured_etcd, guarded_etcd


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with guarded_etcd(tmp_path_factory.mktemp("etcd")) as address_and_tls:
        yield address_and_tls


def test_every_call_works_with_tls_and_a_login_and_a_void_token_is_replaced(guarded):
    address, tls = guarded
    directory = EtcdDirectory([address], PATIENCE, tls, LOGIN)
    entry = Entry(directory, "key", b"value", 60)
    entry.keep()
    assert directory.renew(directory.grant(60))
    # Setting a user's password voids that user's tokens.
    directory._call("auth/user/changepw", dict, name=LOGIN.user, password=LOGIN.password)
    old_token = directory._token
    assert directory.get("key") == b"value"
    assert directory._token != old_token
    entry.remove()
    assert directory.get("key") is None
    assert LOGIN.password not in repr(directory)


@pytest.mark.parametrize(
    ("login", "who"),
    [(None, "a client with no login"), (Login("root", "guess"), "the user 'root'")],
)
def test_a_refused_login_is_named(guarded, login, who):
    address, tls = guarded
    with pytest.raises(ferry.AccessDeniedError, match=f"etcd at {address} refused {who}"):
        EtcdDirectory([address], PATIENCE, tls, login).get("key")


def test_a_fault_of_tls_is_named(guarded, tmp_path):
    address, tls = guarded
    for wrong, cause in [
        (tls._replace(ca=certificate(tmp_path, "other").ca), "certificate verify failed"),
        (tls._replace(ca=None), "certificate verify failed"),
        (Tls(str(tmp_path / "absent.pem")), r"loading .*absent\.pem failed"),
        (Tls(tls.ca), "does not answer"),
        (None, "does not answer"),
    ]:
        with pytest.raises(ferry.UnavailableError, match=cause):
            EtcdDirectory([address], PATIENCE, wrong, LOGIN).get("key")


def test_a_gateway_that_is_switched_off_is_named(tmp_path):
    with (
        configured_etcd(tmp_path, **{"enable-grpc-gateway": False}) as address,
        pytest.raises(
            ferry.UnavailableError, match=r"gateway is switched off.*enable-grpc-gateway"
        ),
    ):
        EtcdDirectory([address], PATIENCE).get("key")
