"""The system test of `yr.datasystem`: two processes of one node, each on an NPU of its own."""

import multiprocessing
import socket
import unittest

import tensorferry.compat

try:
    import torch
    import torch_npu  # noqa: F401
except ImportError as error:
    raise unittest.SkipTest(
        f"{error}; with no NPU, use `tensorferry run --emulate-npu 2`"
    ) from None

tensorferry.compat.install()

from yr.datasystem import ErrorCode, TransferEngine  # noqa: E402

SIZES = [64, 4096, (1 << 20) + 3]
PATIENCE = 60


def contents(number):
    return ((torch.arange(SIZES[number]) * 7 + number) % 251).to(torch.uint8)


class Side:
    """An engine and a buffer of each size on one device."""

    def __init__(self, device_id):
        torch.npu.set_device(device_id)
        device = f"npu:{device_id}"
        self.tensors = [torch.zeros(size, dtype=torch.uint8, device=device) for size in SIZES]
        self.addresses = [tensor.data_ptr() for tensor in self.tensors]
        torch.npu.synchronize()
        self.engine = TransferEngine()
        # It stays bound meanwhile, so that the kernel gives the port to nobody else.
        with socket.socket() as placeholder:
            placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            placeholder.bind(("127.0.0.1", 0))
            self.hostname = f"127.0.0.1:{placeholder.getsockname()[1]}"
            result = self.engine.initialize(self.hostname, "ascend", device)
        assert result.is_ok(), result.to_string()

    def serve(self):
        for number, tensor in enumerate(self.tensors):
            tensor.copy_(contents(number))
        torch.npu.synchronize()
        result = self.engine.batch_register_memory(self.addresses, SIZES)
        assert result.is_ok(), result.to_string()
        return self.hostname, self.addresses

    def unregister(self, number):
        return self.engine.unregister_memory(self.addresses[number]).is_ok()

    def read(self, hostname, number, source):
        target, size = self.addresses[number], SIZES[number]
        return int(self.engine.transfer_sync_read(hostname, target, source, size).get_code())

    def read_all(self, hostname, sources):
        result = self.engine.batch_transfer_sync_read(hostname, self.addresses, sources, SIZES)
        return int(result.get_code())

    def arrived(self):
        return [torch.equal(tensor.cpu(), contents(n)) for n, tensor in enumerate(self.tensors)]

    def finalize(self):
        return self.engine.finalize().is_ok()


def obey(pipe, device_id):
    side = Side(device_id)
    while command := pipe.recv():
        pipe.send(getattr(side, command[0])(*command[1:]))
    side.finalize()


@unittest.skipIf(torch.npu.device_count() < 2, "needs two NPUs")
class TransferBetweenDevices(unittest.TestCase):
    def fork(self, device_id):
        """Return a function that calls a method of a `Side` in a new process."""
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=obey, args=(theirs, device_id), daemon=True)
        process.start()
        theirs.close()

        def call(*command):
            ours.send(command)
            self.assertTrue(ours.poll(PATIENCE), f"no answer to {command[0]}")
            return ours.recv()

        def stop():
            with ours:
                ours.send(None)
                process.join(PATIENCE)
            self.assertEqual(process.exitcode, 0)

        self.addCleanup(stop)
        return call

    def setUp(self):
        self.owner, self.requester = self.fork(0), self.fork(1)
        self.hostname, self.sources = self.owner("serve")

    def test_a_read_fills_only_its_buffer(self):
        code = self.requester("read", self.hostname, 1, self.sources[1])
        self.assertEqual(code, int(ErrorCode.kOk))
        self.assertEqual(self.requester("arrived"), [False, True, False])

    def test_a_batch_fills_every_buffer(self):
        code = self.requester("read_all", self.hostname, self.sources)
        self.assertEqual(code, int(ErrorCode.kOk))
        self.assertEqual(self.requester("arrived"), [True, True, True])

    def test_memory_that_is_not_registered_is_refused(self):
        self.assertTrue(self.owner("unregister", 0))
        for number, source in ((0, self.sources[0]), (2, self.sources[2] + 1)):
            code = self.requester("read", self.hostname, number, source)
            self.assertEqual(code, int(ErrorCode.kNotAuthorized))
        self.assertEqual(self.requester("arrived"), [False, False, False])

    def test_a_finalized_owner_is_an_error(self):
        self.assertTrue(self.owner("finalize"))
        code = self.requester("read", self.hostname, 0, self.sources[0])
        self.assertEqual(code, int(ErrorCode.kRuntimeError))


if __name__ == "__main__":
    unittest.main()
