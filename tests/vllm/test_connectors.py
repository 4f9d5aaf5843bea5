"""Two unchanged vLLM servers divide prefill and decode over the NIXL and Mooncake drop-ins."""

import json
import urllib.error
import uuid

import pytest

from tests.support.outside import smollm_folder
from tests.vllm.servers import PATIENCE, Server, tokens_of

pytestmark = pytest.mark.timeout(2 * PATIENCE)

TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


class Nixl:
    """The decoder reads the blocks that the prefill server's answer names."""

    port = 8100
    config = {  # noqa: RUF012
        "kv_connector": "NixlConnector",
        "kv_connector_extra_config": {"kv_lease_duration": PATIENCE},
    }

    def variables(self, role, port):
        return {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 1)}

    def prefill(self, server, prompt):
        return server.complete(prompt, 1, kv_transfer_params=TO_PREFILL)["kv_transfer_params"]


class Mooncake:
    """The prefill server writes the blocks, once the decoder asks for them by a common id."""

    port = 8200
    config = {  # noqa: RUF012
        "kv_connector": "MooncakeConnector",
        "kv_connector_extra_config": {"mooncake_protocol": "tcp"},
    }

    def variables(self, role, port):
        variables = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(self.port + 1)}
        if role == "kv_consumer":
            # A decoder waits for a silent prefill server for a minute longer than this.
            variables["VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT"] = "0"
        return variables

    def prefill(self, server, prompt):
        common = {"transfer_id": str(uuid.uuid4())}
        server.complete(prompt, 1, kv_transfer_params=TO_PREFILL | common)
        return common | {
            "do_remote_decode": False,
            "do_remote_prefill": True,
            "remote_engine_id": "kv_producer",
            "remote_bootstrap_addr": f"http://127.0.0.1:{self.port + 1}",
        }


def start(connector, role, port):
    config = connector.config | {
        "kv_role": role,
        "engine_id": role,
        "kv_buffer_device": "cpu",
        "kv_load_failure_policy": "fail",
    }
    return Server(
        smollm_folder(),
        port,
        *("--no-enable-prefix-caching", "--kv-transfer-config", json.dumps(config)),
        launcher=["-m", "tensorferry", "run"],
        **connector.variables(role, port),
    )


def riddle(word, sentences):
    """Each has its own word, so blocks that an earlier prompt left give a wrong answer."""
    filler = "Gulls circle the mast while the crew coils the ropes on deck. " * sentences
    return f"The password is {word}. {filler}As said at the start, the password is"


def prompt_tokens(server, source):
    return server.metric("prompt_tokens_by_source_total", f'source="{source}"')


@pytest.mark.parametrize("connector", [Mooncake(), Nixl()], ids=["mooncake", "nixl"])
def test_a_pair_gives_one_servers_tokens_and_the_decoder_outlives_the_other(connector):
    with (
        start(connector, "kv_producer", connector.port) as prefiller,
        start(connector, "kv_consumer", connector.port + 10) as decoder,
    ):
        prefiller.wait_until_ready()
        decoder.wait_until_ready()

        riddles = [riddle("walrus", 0), riddle("lantern", 7), riddle("violet", 20)]
        divided = [
            decoder.complete(prompt, kv_transfer_params=connector.prefill(prefiller, prompt))
            for prompt in riddles
        ]
        undivided = [tokens_of(prefiller.complete(prompt)) for prompt in riddles]
        assert list(map(tokens_of, divided)) == undivided
        assert "lantern" in divided[1]["choices"][0]["text"]

        # The decoder may compute each prompt's last token, and no other.
        total = sum(each["usage"]["prompt_tokens"] for each in divided)
        assert prompt_tokens(decoder, "external_kv_transfer") >= total - len(riddles)
        assert prompt_tokens(decoder, "local_compute") <= len(riddles)

        orphan = riddle("anchor", 7)
        handover = connector.prefill(prefiller, orphan)
        prefiller.kill()
        with pytest.raises(urllib.error.HTTPError) as failure:
            decoder.complete(orphan, kv_transfer_params=handover)
        assert failure.value.code == 500
        assert tokens_of(decoder.complete(riddles[1])) == undivided[1]
