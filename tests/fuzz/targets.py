"""Every parser that reads what another process or a file says."""

from pathlib import Path

from tests.fuzz import (
    applications,
    channel,
    checkpoints,
    client,
    descriptions,
    directory,
    owner,
    ranks,
    rdma,
    ucxx,
)
from tests.support import verbs

TARGETS = {
    "handshakes": owner.Handshakes,
    "requests": owner.Requests,
    "local-requests": owner.LocalRequests,
    "replies": client.Replies,
    "channels": channel.Frames,
    "collectives": ranks.Messages,
    "ucxx-headers": ucxx.WireHeaders,
    "worker-addresses": ucxx.WorkerAddresses,
    "directory-requests": directory.Requests,
    "directory-replies": directory.Replies,
    "tickets": descriptions.Tickets,
    "regions": descriptions.Regions,
    "manifests": descriptions.Manifests,
    "catalogs": descriptions.Catalogs,
    "notes": descriptions.Notes,
    "safetensors": checkpoints.Headers,
    "indexes": checkpoints.Indexes,
    "xclbins": applications.Xclbins,
    "sequences": applications.Sequences,
    "handoffs": applications.Handoffs,
    "graphs": applications.Graphs,
}
if verbs.KIND == "double":
    TARGETS["rdma-records"] = rdma.Records

# Inputs that once broke a target, in a folder of its name. Those named valid-* are accepted.
FINDINGS = Path(__file__).with_name("findings")
