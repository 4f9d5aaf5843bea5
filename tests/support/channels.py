"""Blocking channels between the sites of a test."""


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
