"""Fixtures for the two ends of a transfer: `here` in this process and `owner` in a child."""

import contextlib
import gc
import os
import signal
import sys
import tempfile
from unittest import mock

import cloudpickle
import pytest

from benchmarks.harness.local_ray import IMPORT_SETTINGS
from tests.support import AUTOMATIC, Child, Nursery, Site, verbs
from tests.support.hosts import NoNamespacesError, two_hosts
from tests.support.sample import sample_of


def pytest_addoption(parser):
    parser.addoption(
        "--spread",
        type=int,
        default=1,
        metavar="N",
        help="run each conformance test on one case in N, which differs by test and by commit",
    )
    parser.addoption("--spread-devices", type=int, metavar="N", help="the same, for device cases")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes many seconds or several GiB of memory")
    config.addinivalue_line("markers", "needs(**capabilities): only for cases that declare them")
    # The caller's settings must not reach the engines under test.
    for name in ("TRANSPORTS", "KEY", "SECURITY", "TICKET", "RDMA_DEVICES"):
        os.environ.pop(f"TENSORFERRY_{name}", None)
    # Nor may the tests touch the user's key file.
    folder = tempfile.TemporaryDirectory(prefix="tensorferry-config-")
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name
    if verbs.KIND == "double":
        verbs.load_double()
        os.environ["DOUBLE_RDMA_FOLDER"] = folder.name
    # xdist's workers inherit this, so they agree even if a commit is made while they start.
    if not os.environ.get("TEST_SAMPLE"):
        os.environ["TEST_SAMPLE"] = sample_of(config.rootpath)
    # Collecting the tests imports Ray.
    os.environ.update(IMPORT_SETTINGS)
    # A shell's background job ignores these, and so would every child that the tests start.
    for number, handler in (
        (signal.SIGINT, signal.default_int_handler),
        (signal.SIGHUP, signal.SIG_DFL),
    ):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, handler)


def pytest_report_header(config):
    if config.getoption("spread") > 1 or config.getoption("spread_devices"):
        return f"conformance sample: set TEST_SAMPLE={os.environ['TEST_SAMPLE']} to repeat it"
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The slow tests take turns in one worker, since together they would run out of memory."""
    for item in items:
        if item.get_closest_marker("slow") and item.path.parent.name != "cluster":
            item.add_marker(pytest.mark.xdist_group("slow"))


def pytest_collection_finish():
    # A child gets the tests' functions by value, since importing their module could import torch.
    for name, module in list(sys.modules.items()):
        if name.startswith("tests.") and name.rpartition(".")[2].startswith("test_"):
            cloudpickle.register_pickle_by_value(module)
    # Freezing spares each `gc.collect()` a walk through torch, Ray and thousands of tests.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def case():
    """The transport and memory to use. The conformance suite overrides this with each of CASES."""
    return AUTOMATIC


@pytest.fixture
def case_environment(case):
    """Skips a case that this host lacks, and keeps its environment from later tests."""
    if reason := case.missing():
        pytest.skip(reason)
    with mock.patch.dict(os.environ, case.environment):
        yield


@pytest.fixture
def spawn(nursery, case, case_environment):
    """Makes children, each with an engine built from the keyword arguments.

    Ask for a `fresh` one to change or measure the process itself: it serves no other test. With
    `engine=False` the test calls `start` when it is ready.
    """
    with contextlib.ExitStack() as cleanup:

        def spawn(*, fresh=False, launcher=(), engine=True, **options):
            child = Child(launcher) if launcher else nursery.take(fresh)
            cleanup.callback(nursery.give_back, child, reusable=not (fresh or launcher))
            if engine:
                child.start(case, **options)
            return child

        yield spawn


@pytest.fixture
def new_site(case, case_environment):
    """Makes sites in this process, each with an engine built from the keyword arguments."""
    with contextlib.ExitStack() as cleanup:

        def new_site(**options):
            site = Site()
            site.start(case, **options)
            cleanup.callback(site.stop)
            return site

        yield new_site


@pytest.fixture
def hosts():
    try:
        with two_hosts() as names:
            yield names
    except NoNamespacesError as error:
        pytest.skip(str(error))


@pytest.fixture
def owner(spawn):
    return spawn()


@pytest.fixture
def here(new_site):
    return new_site()


@pytest.fixture
def engine(here):
    return here.engine
