"""Cases that the real Mooncake and the drop-in both pass. They need only unittest and NumPy."""

import time
import unittest

import numpy as np
from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode

PAGE, PAGES = 4096, 16


def started(name="127.0.0.1"):
    engine = TransferEngine()
    assert engine.initialize(name, "P2PHANDSHAKE", "tcp", "") == 0
    return engine


def addresses(arrays):
    return [array.ctypes.data for array in arrays]


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.engine, cls.owner = started(), started("127.0.0.1:1")
        cls.name = f"127.0.0.1:{cls.owner.get_rpc_port()}"
        cls.kept = []  # The original remembers addresses, so no case may get those of another.

    def setUp(self):
        self.local = np.zeros((PAGES, PAGE), np.uint8)
        self.served = np.random.default_rng(0).integers(1, 255, (PAGES, PAGE), np.uint8)
        self.kept.append(self.served)
        halves = addresses(np.split(self.served, 2))
        self.assertEqual(self.owner.batch_register_memory(halves, [PAGES // 2 * PAGE] * 2), 0)
        self.batch = self.name, addresses(self.local), addresses(self.served[::-1]), [PAGE] * PAGES
        self.page = self.name, self.local.ctypes.data, self.served.ctypes.data, PAGE

    def test_single_transfers_need_no_local_registration(self):
        self.assertEqual(self.engine.transfer_sync_read(*self.page), 0)
        np.testing.assert_array_equal(self.local[0], self.served[0])
        self.local[0] = 0
        self.assertEqual(self.engine.transfer_sync_write(*self.page), 0)
        self.assertEqual(self.engine.transfer_sync(*self.page, TransferOpcode.Read), 0)
        self.assertFalse(self.served[0].any())

    def test_batches_across_registrations(self):
        self.assertEqual(self.engine.batch_transfer_sync_read(*self.batch), 0)
        np.testing.assert_array_equal(self.local, self.served[::-1])
        self.local //= 2
        expected = self.local.copy()
        self.assertEqual(self.engine.batch_transfer_sync_write(*self.batch), 0)
        self.assertEqual(self.engine.batch_transfer_sync_read(*self.batch), 0)
        np.testing.assert_array_equal(self.served[::-1], expected)

    def test_batches_in_the_background(self):
        first = self.engine.batch_transfer_async_read(*self.batch)
        self.assertEqual(self.engine.get_batch_transfer_status([first]), 0)
        np.testing.assert_array_equal(self.local, self.served[::-1])
        second = self.engine.transfer_submit_write(*self.page)
        while (status := self.engine.transfer_check_status(second)) == 0:
            time.sleep(0.001)
        self.assertEqual(status, 1)

    def test_an_empty_batch_and_a_repeated_destination(self):
        self.assertEqual(self.engine.batch_transfer_sync_read(self.name, [], [], []), 0)
        twice = [[each] * 2 for each in self.page[1:]]
        self.assertEqual(self.engine.batch_transfer_sync_read(self.name, *twice), 0)
        np.testing.assert_array_equal(self.local[0], self.served[0])

    def test_bad_transfers(self):
        name, local, remote, _ = self.page
        self.assertEqual(
            self.engine.transfer_sync_read(name, local, remote + 7 * PAGE, 2 * PAGE), -1
        )
        self.assertEqual(self.engine.batch_transfer_sync_read(name, [local], [remote] * 2, [1]), -1)
        self.assertEqual(self.owner.unregister_memory(remote), 0)
        self.assertEqual(self.engine.transfer_sync_read(*self.page), -1)

    def test_registering(self):
        other, start = self.local.ctypes.data, self.served.ctypes.data
        self.assertEqual(self.owner.register_memory(start + 1, 1), -7)
        self.assertEqual(self.owner.register_memory(other, 0), -1)
        self.assertEqual(self.owner.batch_register_memory([other, start], [PAGE, PAGE]), -7)
        self.assertEqual(self.owner.unregister_memory(other), -3)
        self.assertEqual(self.owner.batch_unregister_memory([start, start + 8 * PAGE]), 0)

    def test_managed_buffers_and_a_transfer_to_itself(self):
        first, second = (self.owner.allocate_managed_buffer(PAGE) for _ in range(2))
        self.assertEqual(self.owner.write_bytes_to_buffer(first, b"ferry", 5), 0)
        self.assertEqual(self.owner.transfer_sync_read(self.name, second, first, 5), 0)
        self.assertEqual(self.owner.read_bytes_from_buffer(second, 5), b"ferry")
        self.assertEqual(self.owner.free_managed_buffer(first, PAGE), 0)

    def test_a_notification(self):
        note = TransferNotify("name", "text")
        self.assertEqual(self.engine.transfer_sync(*self.page, TransferOpcode.Write, note), 0)
        self.assertEqual([(n.name, n.msg) for n in self.owner.get_notifies()], [("name", "text")])

    def test_probes(self):
        self.assertEqual(self.engine.send_probe(self.name), 0)
        # In the network of this test, nothing listens there.
        self.assertNotEqual(self.engine.send_probe("127.0.0.1:1"), 0)


if __name__ == "__main__":
    unittest.main()
