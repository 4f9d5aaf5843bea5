"""Cases that the real NIXL and the drop-in both pass. They need only unittest and NumPy."""

import socket
import tempfile
import time
import unittest
from pathlib import Path

import numpy as np
from nixl import _bindings as errors
from nixl._api import nixl_agent, nixl_agent_config

PAGE, PAGES = 4096, 16


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return result


class Case(unittest.TestCase):
    def setUp(self):
        config = nixl_agent_config(capture_telemetry=True, backends=["UCX", "POSIX"])
        self.agent, self.owner = nixl_agent("here", config), nixl_agent("owner")
        self.local = np.zeros((PAGES, PAGE), np.uint8)
        self.served = np.random.default_rng(0).integers(1, 255, (PAGES, PAGE), np.uint8)
        self.register(self.agent, self.local)
        # Two registrations that are neighbours.
        self.halves = [self.register(self.owner, half) for half in np.split(self.served, 2)]
        self.assertEqual(self.agent.add_remote_agent(self.owner.get_agent_metadata()), b"owner")

    def register(self, agent, array):
        return agent.register_memory([(array.ctypes.data, array.nbytes, 0, "")], "DRAM")

    def descs(self, *arrays):
        return self.agent.get_xfer_descs([(a.ctypes.data, a.nbytes, 0) for a in arrays], "DRAM")

    def request(self, operation, local, remote, note=b"", peer="owner"):
        return self.agent.initialize_xfer(
            operation, self.descs(*local), self.descs(*remote), peer, note
        )

    def complete(self, request, note=b""):
        self.assertIn(self.agent.transfer(request, note), ("PROC", "DONE"))
        until(lambda: self.agent.check_xfer_state(request) == "DONE")

    def notes(self, agent, sender, count):
        until(
            lambda: (
                self.agent.update_notifs() is None
                or len(agent.update_notifs().get(sender, [])) >= count
            )
        )
        return agent.notifs.pop(sender)


class Transfers(Case):
    def test_reads_and_writes_across_registrations(self):
        self.complete(self.request("READ", self.local, self.served[::-1]))
        np.testing.assert_array_equal(self.local, self.served[::-1])
        self.complete(self.request("WRITE", self.local, self.served, b"written", b"owner"))
        self.assertEqual(self.notes(self.owner, "here", 1), [b"written"])
        np.testing.assert_array_equal(self.local, self.served)

    def test_prepared_lists_plain_and_strided(self):
        local = self.agent.prep_xfer_dlist("NIXL_INIT_AGENT", self.descs(*self.local))
        rows = [(self.served[first].ctypes.data, PAGE, 0, 2 * PAGE, 4) for first in (1, 8)]
        remote = self.agent.prep_xfer_dlist("owner", np.array(rows, np.uint64), "DRAM")
        indices = np.array([7, 0, 3, 4], np.int32)
        self.complete(self.agent.make_prepped_xfer("READ", local, [0, 1, 2, 3], remote, indices))
        np.testing.assert_array_equal(self.local[:4], self.served[[14, 1, 7, 8]])
        for ours, theirs in ([[0], [8]], [[-1], [0]], [[], []], [[0, 1], [0]]):
            with self.assertRaises(errors.nixlInvalidParamError):
                self.agent.make_prepped_xfer("READ", local, ours, remote, theirs)
        with self.assertRaises(errors.nixlInvalidParamError):
            self.agent.make_prepped_xfer("READ", remote, [0], local, [0])
        for handle in (local, remote, local):
            self.agent.release_dlist_handle(handle)

    def test_a_request_is_posted_again_with_its_note_or_a_new_one(self):
        request = self.request("READ", self.local[:1], self.served[:1], b"one")
        with self.assertRaises(errors.nixlNotPostedError):
            self.agent.check_xfer_state(request)
        for note in (b"", b"", b"two"):
            self.complete(request, note)
        self.assertEqual(self.notes(self.owner, "here", 3), [b"one", b"one", b"two"])
        self.assertEqual(self.agent.query_xfer_backend(request), "UCX")
        self.agent.release_xfer_handle(request)
        self.agent.release_xfer_handle(request)

    def test_an_empty_transfer_carries_its_note(self):
        self.complete(self.request("READ", [self.local[0, :0]], [self.served[0, :0]], b"empty"))
        self.assertEqual(self.notes(self.owner, "here", 1), [b"empty"])

    def test_one_destination_twice(self):
        self.complete(self.request("READ", [self.local[0]] * 2, [self.served[3]] * 2))
        np.testing.assert_array_equal(self.local[0], self.served[3])

    def test_an_agent_transfers_to_itself(self):
        self.local[1] = 7
        sides = self.descs(self.local[0]), self.descs(self.local[1])
        self.complete(self.agent.initialize_xfer("READ", *sides, "here", b"self", ["UCX"]))
        self.assertTrue((self.local[0] == 7).all())
        self.assertEqual(self.notes(self.agent, "here", 1), [b"self"])

    def test_what_is_not_registered_is_not_found(self):
        other = np.zeros(PAGE, np.uint8)
        wrong_device = self.agent.get_xfer_descs([(self.served.ctypes.data, PAGE, 1)], "DRAM")
        for make in (
            lambda: self.request("READ", [other], self.served[:1]),
            lambda: self.request("READ", self.local[:1], [other]),
            lambda: self.request("READ", [self.local[:2]], [self.served[7:9]]),
            lambda: self.request("READ", self.local[:1], self.served[:1], peer="nobody"),
            lambda: self.agent.initialize_xfer(
                "READ", self.descs(self.local[0]), wrong_device, "owner"
            ),
            lambda: self.agent.prep_xfer_dlist("", self.descs(other)),
        ):
            self.assertRaises(errors.nixlNotFoundError, make)

    def test_the_two_sides_must_match(self):
        for local in (self.local[:2], [self.local[0, :1]]):
            with self.assertRaises(errors.nixlInvalidParamError):
                self.request("READ", local, self.served[:1])

    def test_telemetry(self):
        local = self.agent.prep_xfer_dlist("", self.descs(*self.local))
        remote = self.agent.prep_xfer_dlist("owner", self.descs(*self.served))
        request = self.agent.make_prepped_xfer("READ", local, [0, 1, 5], remote, [2, 3, 4])
        self.complete(request)
        telemetry = self.agent.get_xfer_telemetry(request)
        self.assertEqual((telemetry.totalBytes, telemetry.descCount), (3 * PAGE, 2))
        self.assertGreaterEqual(telemetry.xferDuration, telemetry.postDuration)
        self.assertGreater(telemetry.startTime, 0)
        own = self.descs(self.served[0]), self.descs(self.served[1])
        request = self.owner.initialize_xfer("READ", *own, "owner")
        self.assertRaises(errors.nixlNoTelemetryError, self.owner.get_xfer_telemetry, request)


class Registrations(Case):
    def test_later_memory_is_known_once_the_metadata_is_added_again(self):
        for metadata_of in (
            lambda _: self.owner.get_agent_metadata(),
            self.owner.get_partial_agent_metadata,
        ):
            self.later = [np.full(PAGE, 5, np.uint8), *getattr(self, "later", [])]
            registered = self.register(self.owner, self.later[0])
            self.assertFalse(self.agent.check_remote_metadata("owner", registered.trim()))
            self.agent.add_remote_agent(metadata_of(registered))
            self.assertTrue(self.agent.check_remote_metadata("owner", registered.trim()))
            self.complete(self.request("READ", self.local[:2], [self.later[0], self.served[0]]))
            np.testing.assert_array_equal(self.local[:2], [self.later[0], self.served[0]])

    def test_repeats_and_overlaps_are_counted(self):
        again, across = (self.register(self.owner, a) for a in (self.served[:8], self.served[6:10]))
        self.owner.deregister_memory(again)
        self.agent.add_remote_agent(self.owner.get_agent_metadata())
        self.complete(
            self.request(
                "READ", [self.local[:2], self.local[2]], [self.served[7:9], self.served[0]]
            )
        )
        np.testing.assert_array_equal(self.local[:3], self.served[[7, 8, 0]])
        for descs in (again, across):
            self.owner.deregister_memory(descs)
            self.assertRaises(errors.nixlNotFoundError, self.owner.deregister_memory, descs)

    def test_a_prepared_list_serves_the_registrations_that_remain(self):
        later = self.register(self.agent, array := np.zeros(PAGE, np.uint8))
        local = self.agent.prep_xfer_dlist("", self.descs(self.local[0], array))
        remote = self.agent.prep_xfer_dlist("owner", self.descs(*self.served))
        self.agent.deregister_memory(later)
        self.complete(self.agent.make_prepped_xfer("READ", local, [0], remote, [9]))
        np.testing.assert_array_equal(self.local[0], self.served[9])

    def test_metadata(self):
        with self.assertRaises(errors.nixlInvalidParamError):
            self.agent.add_remote_agent(self.agent.get_agent_metadata())
        self.assertRaises(errors.nixlMismatchError, self.agent.add_remote_agent, b"rubbish")
        self.assertTrue(self.agent.check_remote_metadata("owner"))
        for _ in range(2):
            self.agent.remove_remote_agent("owner")
        self.assertFalse(self.agent.check_remote_metadata("owner"))
        self.assertRaises(errors.nixlNotFoundError, self.agent.send_notif, "owner", b"")

    def test_descriptor_lists(self):
        descs = self.agent.get_reg_descs([(8, 2, 0, "label"), (16, 4, 1, "")], "cuda")
        self.assertEqual((descs.descCount(), descs[0]), (2, (8, 2, 0, b"label")))
        self.assertEqual((descs.getType(), descs.trim()[1]), (errors.VRAM_SEG, (16, 4, 1)))
        array = np.array([[8, 2, 0], [16, 4, 1]], np.uint64)
        self.assertEqual(self.agent.get_xfer_descs(array, "VRAM"), descs.trim())
        for each in (descs, descs.trim()):
            self.assertEqual(
                self.owner.deserialize_descs(self.agent.get_serialized_descs(each)), each
            )
        for badly_formed in (([(8, 2)], "DRAM"), ([(8, 2, 0)],), (descs,), (array[:, :2], "DRAM")):
            self.assertIsNone(self.agent.get_xfer_descs(*badly_formed))

    def test_back_ends(self):
        agent = nixl_agent("bare", nixl_agent_config(backends=[]))
        self.assertIn("UCX", agent.get_plugin_list())
        agent.create_backend("UCX", {})
        self.assertEqual(agent.get_backend_mem_types("UCX"), ["DRAM_SEG", "VRAM_SEG"])
        self.assertRaises(errors.nixlInvalidParamError, agent.create_backend, "UCX")
        self.assertRaises(errors.nixlNotFoundError, agent.create_backend, "NONE")


class Notifications(Case):
    def test_they_may_be_empty_text_or_large_and_stay_in_order(self):
        large = self.served.tobytes() * 16
        for note in (b"", "text", large, b"last"):
            self.agent.send_notif("owner", note)
        self.assertEqual(self.notes(self.owner, "here", 4), [b"", b"text", large, b"last"])
        self.assertEqual(self.owner.get_new_notifs(), {})

    def test_a_tag_is_found_once(self):
        self.agent.send_notif("owner", b"tag and more")
        until(
            lambda: (
                self.agent.update_notifs() is None
                or self.owner.check_remote_xfer_done("here", b"tag")
            )
        )
        self.assertFalse(self.owner.check_remote_xfer_done("here", b"tag"))


class Files(Case):
    def test_pages_go_to_two_files_and_back(self):
        files = [self.enterContext(tempfile.NamedTemporaryFile()) for _ in range(2)]
        registered = self.agent.register_memory([(0, 0, f.fileno(), "") for f in files], "FILE")
        places = [(page // 2 * PAGE, PAGE, files[page % 2].fileno()) for page in range(PAGES + 1)]

        def request(operation, pages, places):
            on_disk = self.agent.get_xfer_descs(places, "FILE")
            return self.agent.initialize_xfer(operation, self.descs(*pages), on_disk, "here")

        self.local[:] = self.served
        self.complete(writing := request("WRITE", self.local, places[:-1]))
        self.assertEqual(self.agent.query_xfer_backend(writing), "POSIX")
        self.assertEqual(files[1].read(), self.served[1::2].tobytes())
        self.complete(request("READ", self.local[::-1], places[:-1]))
        np.testing.assert_array_equal(self.local[::-1], self.served)
        with self.assertRaises(errors.nixlBackendError):
            self.complete(request("READ", self.local[:1], places[-1:]))

        names = [(0, 0, 0, files[0].name), (0, 0, 0, files[0].name + ".absent")]
        found, absent = self.agent.query_memory(names, "POSIX", "FILE")
        self.assertEqual((found["size"], absent), (str(PAGES // 2 * PAGE), None))
        self.agent.deregister_memory(registered)
        self.assertRaises(errors.nixlNotFoundError, request, "READ", self.local, places[:-1])

    def test_a_label_can_name_the_path(self):
        path = Path(self.enterContext(tempfile.TemporaryDirectory())) / "a:page"

        def register(label, device=1):
            return self.agent.register_memory([(0, PAGE, device, f"{label}:{path}")], "FILE")

        self.assertRaises(errors.nixlBackendError, register, "rw")
        self.local[0] = self.served[0]
        for label, operation, page in (("rw,create", "WRITE", 0), ("ro", "READ", 1)):
            registered = register(label)
            self.assertRaises(errors.nixlBackendError, register, label)
            sides = self.descs(self.local[page]), registered.trim()
            self.complete(self.agent.initialize_xfer(operation, *sides, "here"))
            self.agent.deregister_memory(registered)
        self.assertEqual((path.read_bytes(), bytes(self.local[1])), (bytes(self.served[0]),) * 2)

    def test_the_inner_agent_can_be_replaced(self):
        agent, config = nixl_agent("new", nixl_agent_config(backends=[])), errors.nixlAgentConfig()
        config.syncMode = errors.NIXL_THREAD_SYNC_RW
        agent.agent = errors.nixlAgent("new", config)
        self.assertIn("POSIX", agent.agent.getAvailPlugins())
        agent.create_backend("POSIX")
        self.assertEqual(self.register(agent, self.local).descCount(), 1)


class Listener(Case):
    def setUp(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.owner = nixl_agent("owner", nixl_agent_config(True, True, self.port))
        self.agent = nixl_agent("here", nixl_agent_config(True, True, 0))
        self.local, self.served = np.zeros(PAGE, np.uint8), np.full(PAGE, 7, np.uint8)
        self.register(self.agent, self.local)
        self.register(self.owner, self.served)

    def test_metadata_is_fetched_sent_and_invalidated(self):
        self.agent.fetch_remote_metadata("owner", "127.0.0.1", self.port)
        until(lambda: self.agent.check_remote_metadata("owner", self.descs(self.served)))
        self.complete(self.request("READ", [self.local], [self.served]))
        self.assertTrue((self.local == 7).all())

        self.agent.send_local_metadata("127.0.0.1", self.port)
        until(lambda: self.owner.check_remote_metadata("here", self.descs(self.local)))
        later = self.register(self.agent, array := np.zeros(PAGE, np.uint8))
        self.agent.send_partial_agent_metadata(later, ip_addr="127.0.0.1", port=self.port)
        until(lambda: self.owner.check_remote_metadata("here", self.descs(array)))
        self.agent.invalidate_local_metadata("127.0.0.1", self.port)
        until(lambda: not self.owner.check_remote_metadata("here"))

    def test_a_port_that_is_taken_and_no_central_store(self):
        with self.assertRaises(RuntimeError):
            nixl_agent("late", nixl_agent_config(True, True, self.port))
        self.assertRaises(errors.nixlInvalidParamError, self.agent.send_local_metadata)
        self.assertRaises(errors.nixlInvalidParamError, self.agent.fetch_remote_metadata, "owner")


if __name__ == "__main__":
    unittest.main()
