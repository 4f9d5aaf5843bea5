"""A TCP relay on loopback that stands for the network between two engines."""

import contextlib
import socket
import threading
import time


def split_address(address):
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


class Link:
    """One relayed connection, with a record of what each end sent."""

    def __init__(self, client, server):
        self.sockets = (client, server)
        self.from_client = bytearray()
        self.from_server = bytearray()
        # Each gets the bytes as they come, and returns those to pass on.
        self.edit_from_client = self.edit_from_server = lambda chunk: chunk
        self.flowing = threading.Event()
        self.flowing.set()

    def cut(self):
        for end in self.sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


class Relay:
    """Forwards connections from `address` to `target`, which is set once it is known."""

    def __init__(self):
        self.target = None
        self.links = []
        # Seconds of delay for each 64 KiB or less.
        self.delay = 0.0
        # Called with each new link, before it carries anything.
        self.prepare = lambda link: None
        self._listener = socket.create_server(("127.0.0.1", 0))
        # A large buffer here would hide the progress of a slow link from the sender.
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._pumps = []
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def hold(self):
        """Delay all that the present connections carry, their ends too. New ones still work."""
        for link in self.links:
            link.flowing.clear()

    def release(self):
        for link in self.links:
            link.flowing.set()

    def cut(self):
        for link in self.links:
            link.cut()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.cut()
        for pump in self._pumps:
            pump.join()
        for link in self.links:
            for end in link.sockets:
                end.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(self.target)
                link = Link(client, server)
                self.prepare(link)
                self.links.append(link)
                for route in (client, server, link.from_client), (server, client, link.from_server):
                    pump = threading.Thread(target=self._pump, args=(link, *route), daemon=True)
                    self._pumps.append(pump)
                    pump.start()

    def _pump(self, link, source, sink, record):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 16):
                record += chunk
                link.flowing.wait()
                time.sleep(self.delay)
                edit = link.edit_from_client if source is link.sockets[0] else link.edit_from_server
                sink.sendall(edit(chunk))
        link.flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
