"""Our declarations of UCX's interface, in C++ and in ctypes, agree with UCX's own headers."""

import ctypes
import operator
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tensorferry._ucxx_wire import libucp
from tests.support.outside import ROOT, wheel_ucx

# UCX's name for each structure, then for each of its fields that is not padding, in order.
# The port, "-", has no name there.
STRUCTURES = {
    libucp.ContextParams: "ucp_params_t field_mask features",
    libucp.WorkerParams: "ucp_worker_params_t field_mask thread_mode",
    libucp.SocketAddress: "ucs_sock_addr_t addr addrlen",
    libucp.ListenerParams: "ucp_listener_params_t field_mask sockaddr conn_handler.cb",
    libucp.ListenerAttributes: "ucp_listener_attr_t field_mask sockaddr.ss_family -",
    libucp.EndpointParams: (
        "ucp_ep_params_t field_mask address err_mode err_handler.cb flags sockaddr conn_request"
    ),
    libucp.HandlerParams: "ucp_am_handler_param_t field_mask id flags cb",
    libucp.ActiveMessageInfo: "ucp_am_recv_param_t recv_attr reply_ep",
    libucp.RequestParams: "ucp_request_param_t op_attr_mask flags cb",
    libucp.Received: "ucp_tag_recv_info_t sender_tag length",
}
CONSTANTS = {
    "OK": "UCS_OK",
    "IN_PROGRESS": "UCS_INPROGRESS",
    "CANCELED": "UCS_ERR_CANCELED",
    "CONNECTION_RESET": "UCS_ERR_CONNECTION_RESET",
    "ContextParams.FEATURES": (
        "UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_WAKEUP | UCP_FEATURE_STREAM"
        " | UCP_FEATURE_AM"
    ),
    "WorkerParams.SERIALIZED": "UCS_THREAD_MODE_SERIALIZED",
    "ListenerParams.MASK": (
        "UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER"
    ),
    "EndpointParams.TO_WORKER": "UCP_EP_PARAM_FIELD_REMOTE_ADDRESS",
    "EndpointParams.HANDLES_ERRORS": (
        "UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER"
    ),
    "EndpointParams.TO_LISTENER": "UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS",
    "EndpointParams.FROM_REQUEST": "UCP_EP_PARAM_FIELD_CONN_REQUEST",
    "EndpointParams.REPORT_LOST_PEER": "UCP_ERR_HANDLING_MODE_PEER",
    "EndpointParams.CLIENT_SERVER": "UCP_EP_PARAMS_FLAGS_CLIENT_SERVER",
    "HandlerParams.MASK": "UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB",
    "ActiveMessageInfo.HAS_ENDPOINT": "UCP_AM_RECV_ATTR_FIELD_REPLY_EP",
    "ActiveMessageInfo.RENDEZVOUS": "UCP_AM_RECV_ATTR_FLAG_RNDV",
    "RequestParams.PLAIN": "UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_MEMORY_TYPE",
    "RequestParams.HAS_FLAGS": "UCP_OP_ATTR_FIELD_FLAGS",
    "RequestParams.ALWAYS_REQUEST": "UCP_OP_ATTR_FLAG_NO_IMM_CMPL",
    "RequestParams.FORCE_CLOSE": "UCP_EP_CLOSE_FLAG_FORCE",
    "RequestParams.WAIT_FOR_ALL": "UCP_STREAM_RECV_FLAG_WAITALL",
    "RequestParams.NAME_THE_SENDER": "UCP_AM_SEND_FLAG_REPLY",
}
# Wire mode writes these masks as a plain 1.
FIRST_FIELDS = [
    "UCP_PARAM_FIELD_FEATURES",
    "UCP_WORKER_PARAM_FIELD_THREAD_MODE",
    "UCP_LISTENER_ATTR_FIELD_SOCKADDR",
]
ERRORS = (
    "NO_MEMORY INVALID_PARAM UNREACHABLE MESSAGE_TRUNCATED NO_DEVICE BUSY UNSUPPORTED CANCELED "
    "CONNECTION_RESET"
)
CALLBACKS = {
    "ucp_send_nbx_callback_t": libucp.OnComplete,
    "ucp_tag_recv_nbx_callback_t": libucp.OnComplete,
    "ucp_stream_recv_nbx_callback_t": libucp.OnComplete,
    "ucp_am_recv_data_nbx_callback_t": libucp.OnComplete,
    "ucp_err_handler_cb_t": libucp.OnError,
    "ucp_listener_conn_callback_t": libucp.OnConnection,
    "ucp_am_recv_callback_t": libucp.OnActiveMessage,
}


def widths(*types):
    sizes = [0 if each is None else ctypes.sizeof(each) for each in types]
    return f"std::array<size_t, {len(sizes)}>{{{', '.join(map(str, sizes))}}}"


def native_functions():
    source = (ROOT / "native/streams/ucx/library.cpp").read_text()
    found = re.findall(r'find\(ucp->(\w+), "(\w+)"\)', source)
    assert found
    for ours, theirs in found:
        yield f"WIDTHS(decltype(Library::{ours})) == WIDTHS(decltype(&{theirs}))"


def wire_structures():
    for ours, names in STRUCTURES.items():
        theirs, *their_fields = names.split()
        our_fields = [name for name, _ in ours._fields_ if name not in ("unused", "later")]
        for our_field, their_field in zip(our_fields, their_fields, strict=True):
            field = getattr(ours, our_field)
            if their_field != "-":
                yield f"offsetof({theirs}, {their_field}) == {field.offset}"
                yield f"sizeof(std::declval<{theirs}>().{their_field}) == {field.size}"
        if ours is not libucp.ActiveMessageInfo:  # UCX allocates that one.
            yield f"sizeof({theirs}) <= {ctypes.sizeof(ours)}"
    port = libucp.ListenerAttributes.port.offset
    yield f"offsetof(ucp_listener_attr_t, sockaddr) + offsetof(sockaddr_in, sin_port) == {port}"


def wire_constants():
    for ours, theirs in CONSTANTS.items():
        yield f"({theirs}) == {operator.attrgetter(ours)(libucp)}"
    yield from (f"{name} == 1" for name in FIRST_FIELDS)
    for name, status in zip(ERRORS.split(), libucp._ERRORS, strict=True):
        yield f"UCS_ERR_{name} == {status}"


def wire_functions():
    for name, types in libucp._FUNCTIONS.items():
        yield f"WIDTHS(decltype(&{name})) == {widths(*types)}"
    for theirs, ours in CALLBACKS.items():
        yield f"starts_with(WIDTHS({theirs}), {widths(ours._restype_, *ours._argtypes_)})"


@pytest.fixture(params=["system", "wheel"])
def headers(request):
    system = request.param == "system"
    folder = Path("/usr/include") if system else Path(wheel_ucx()).parents[1] / "include"
    if not (folder / "ucp/api/ucp.h").exists():
        pytest.skip(f"needs UCX's headers in {folder}" + ": install libucx-dev" * system)
    return folder


def test_our_declarations_agree_with_the_headers(headers):
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        pytest.skip(f"needs {compiler}")
    claims = [*native_functions(), *wire_structures(), *wire_constants(), *wire_functions()]
    source = Path(__file__).with_name("ucx_abi.cpp").read_text()
    source += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims)
    done = subprocess.run(
        [compiler, "-std=c++20", "-fsyntax-only", f"-I{headers}", f"-I{ROOT}/native", "-xc++", "-"],
        input=source,
        env={**os.environ, "LD_PRELOAD": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


def test_every_structure_and_constant_of_wire_mode_is_checked():
    declared = vars(libucp)
    structures = [each for each in declared.values() if hasattr(each, "_fields_")]
    assert set(structures) == set(STRUCTURES)
    names = {name for name, value in declared.items() if isinstance(value, int)}
    for structure in structures:
        names |= {f"{structure.__name__}.{name}" for name in vars(structure) if name.isupper()}
    assert names == set(CONSTANTS)
