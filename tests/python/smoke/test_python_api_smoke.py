"""Checks `yr.datasystem` between two nodes: start an owner on one and a requester on the other."""

import argparse
import contextlib
import multiprocessing
import sys
import time

import tensorferry.compat


class SmokeError(Exception):
    pass


def at_least(lowest):
    def whole_number(text):
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return whole_number


def addresses(text):
    return [int(word, 16) for word in text.split(",")]


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--role", required=True, choices=["owner", "requester"])
    add("--local-hostname", required=True, metavar="HOST:PORT")
    add("--device-id", required=True, type=at_least(0))
    add("--size", required=True, type=at_least(1), help="bytes in each buffer")

    add = parser.add_argument_group("owner").add_argument
    add("--register-count", type=at_least(1), default=1, help="buffers to make")
    add("--src-addrs", type=addresses, help="register these hexadecimal addresses instead")
    add("--hold-seconds", type=at_least(0), default=600, help="how long to serve; 0 until Enter")

    add = parser.add_argument_group("requester").add_argument
    add("--peer-hostname", metavar="HOST:PORT")
    add("--peer-device-id", type=at_least(0))
    add("--remote-addrs", type=addresses, help="hexadecimal, separated by commas")
    add("--auto-verify-data", action="store_true", help="expect the owner's device id plus 1")
    add("--verify-byte", type=int, choices=range(256), metavar="0..255", help="expect this byte")
    add("--requester-count", type=at_least(1), default=1, help="requesters to run at once")
    add("--requester-port-step", type=at_least(1), default=1)
    add("--requester-device-step", type=at_least(0), default=0)

    options = parser.parse_args(argv)
    if not options.local_hostname.rpartition(":")[2].isdecimal():
        parser.error("--local-hostname needs a port")
    if options.role == "requester":
        if not (options.peer_hostname and options.remote_addrs):
            parser.error("a requester needs --peer-hostname and --remote-addrs")
        if options.auto_verify_data and options.peer_device_id is None:
            parser.error("--auto-verify-data needs --peer-device-id")
    return options


def say(line):
    # In one write, so that the lines of concurrent requesters stay whole.
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def check(call, result):
    if result.is_error():
        raise SmokeError(f"{call} failed: {result.to_string()}")


def byte_of(device_id):
    return (device_id + 1) % 256


def filled(count, size, value, device_id):
    try:
        import torch
        import torch_npu  # noqa: F401
    except ImportError as error:
        raise SmokeError(f"{error}; with no NPU, use `tensorferry run --emulate-npu 2`") from None
    torch.npu.set_device(device_id)
    device = f"npu:{device_id}"
    tensors = [torch.full((size,), value, dtype=torch.uint8, device=device) for _ in range(count)]
    torch.npu.synchronize()
    return tensors


@contextlib.contextmanager
def started(hostname, device_id):
    from yr.datasystem import TransferEngine

    engine = TransferEngine()
    check("initialize", engine.initialize(hostname, "ascend", f"npu:{device_id}"))
    try:
        yield engine
    finally:
        engine.finalize()


def own(options):
    hostname, device_id, size = options.local_hostname, options.device_id, options.size
    count = 0 if options.src_addrs else options.register_count
    tensors = filled(count, size, byte_of(device_id), device_id)
    sources = options.src_addrs or [tensor.data_ptr() for tensor in tensors]
    listed = ",".join(map(hex, sources))
    with started(hostname, device_id) as engine:
        check("batch_register_memory", engine.batch_register_memory(sources, [size] * len(sources)))
        say(
            f"[OWNER_READY] local_hostname={hostname} device_id={device_id} "
            f"register_count={len(sources)} size={size} remote_addrs={listed}"
        )
        say(
            f"[OWNER_READY_FOR_REQUESTER] --peer-hostname {hostname} "
            f"--peer-device-id {device_id} --remote-addrs {listed}"
        )
        if options.hold_seconds:
            time.sleep(options.hold_seconds)
        else:
            sys.stdin.readline()


def request(options, number=0):
    host, _, port = options.local_hostname.rpartition(":")
    hostname = f"{host}:{int(port) + number * options.requester_port_step}"
    device_id = options.device_id + number * options.requester_device_step
    expected = byte_of(options.peer_device_id) if options.auto_verify_data else options.verify_byte
    sources, size = options.remote_addrs, options.size
    # Any byte but the expected one, so that a read which moved nothing cannot pass.
    tensors = filled(len(sources), size, 255 - (expected or 0), device_id)
    targets = [tensor.data_ptr() for tensor in tensors]
    with started(hostname, device_id) as engine:
        result = engine.batch_transfer_sync_read(
            options.peer_hostname, targets, sources, [size] * len(sources)
        )
        check("batch_transfer_sync_read", result)
    for source, tensor in zip(sources, tensors, strict=True):
        if expected is not None and (wrong := int((tensor.cpu() != expected).sum())):
            raise SmokeError(f"{wrong} of the {size} bytes from {source:#x} are not {expected}")
    say(
        f"[REQUESTER_DONE] peer_hostname={options.peer_hostname} "
        f"batch_size={len(sources)} bytes_each={size}"
    )


def request_concurrently(options):
    # A device cannot be used after a fork, so this process never touches one.
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(target=lambda *args: sys.exit(status_of(request, *args)), args=(options, n))
        for n in range(options.requester_count)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    if failed := sum(child.exitcode != 0 for child in children):
        raise SmokeError(f"{failed} of {len(children)} requesters failed")
    say(f"[REQUESTER_CONCURRENT_DONE] requester_count={len(children)}")


def status_of(role, *args):
    try:
        role(*args)
    except (SmokeError, RuntimeError) as error:
        print(f"[ERROR] {error}", file=sys.stderr)
        return 1
    return 0


def main(argv=None):
    options = parse(argv)
    tensorferry.compat.install()
    if options.role == "owner":
        return status_of(own, options)
    return status_of(request if options.requester_count == 1 else request_concurrently, options)


if __name__ == "__main__":
    sys.exit(main())
