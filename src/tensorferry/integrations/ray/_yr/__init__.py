"""The "YR" transport: the plug-in, with all traffic between nodes on one known port.

Producers listen on loopback only. A consumer on another node finds the producer's node worker in
the directory, has it take over the snapshot, and pulls from that worker's port.
"""
