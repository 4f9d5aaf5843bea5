"""Blocking channels between the sites of a test."""

from tests.support.data import BIG, pattern


def connected(here, there, **options):
    """Both ends of a new channel between two sites of this process. `there` listens."""
    with there.engine.listen_blocking(**options) as listener:
        return here.engine.connect_blocking(listener.address), listener.accept()


def connected_to(here, child):
    """Our end of a new channel. The child has the other as `site.channel`."""

    def connect(site, address):
        site.channel = site.engine.connect_blocking(address)

    with here.engine.listen_blocking() as listener:
        child.call(connect, listener.address)
        return listener.accept()


def join(dialler, listener, *address):
    """Give two children the ends of a new channel, each as `site.channel`."""

    def listen(site, *address):
        site.listener = site.engine.listen_blocking(*address)
        return site.listener.address

    def connect(site, address):
        site.channel = site.engine.connect_blocking(address)

    dialler.call(connect, listener.call(listen, *address))
    listener.call(lambda site: setattr(site, "channel", site.listener.accept()))


def check_delivery(sender, receiver):
    """Send a large message between two joined children, and return its transport."""

    def receive(site):
        site.channel.recv(buffer := site.blank(BIG))
        site.expect(buffer, pattern(BIG))
        return site.channel.transport

    sender.begin(lambda site: site.channel.send(site.filled(BIG)))
    transport = receiver.call(receive)
    sender.result()
    return transport
