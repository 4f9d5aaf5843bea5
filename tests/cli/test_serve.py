"""`serve` and `pull`."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from benchmarks.weights.network import switched_hosts
from tensorferry import Share
from tests.storage.forms import entry, firsts, raw, write_index, write_shard
from tests.support import PATIENCE, MiB, assert_same, eventually, pattern
from tests.support.hosts import IPV4, launcher
from tests.support.outside import smollm_folder

NBYTES = 70 * MiB + 4


@contextlib.contextmanager
def serving(*arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", "tensorferry", "serve", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "model.safetensors"
    header = {"odd": entry("U8", [3], 0, 3), "w": entry("I32", [NBYTES // 4], 3, 3 + NBYTES)}
    path.write_bytes(raw(header | {"__metadata__": {"k": "v"}}, 3 + NBYTES))
    with serving(path) as ticket:
        yield path, ticket


def test_pull_copies_the_file_bit_for_bit_over_tcp(ferry_command, served, tmp_path):
    path, ticket = served
    done = ferry_command("pull", ticket, "-o", tmp_path / "copy", TENSORFERRY_TRANSPORTS="tcp")
    assert "73.4 MB over tcp" in done.stdout
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()


def test_pull_takes_its_ticket_from_standard_input_or_the_environment(ferry_command, tmp_path):
    with serving(write_shard(tmp_path / "source", a=1)) as ticket:
        ferry_command("pull", "-o", tmp_path / "1", given=f"{ticket}\n")
        ferry_command("pull", "-", "-o", tmp_path / "2", given=ticket, TENSORFERRY_TICKET="other")
        ferry_command("pull", "-o", tmp_path / "3", TENSORFERRY_TICKET=ticket)
    assert [firsts(load_file(tmp_path / name)) for name in "123"] == [{"a": 1}] * 3
    assert "TENSORFERRY_TICKET" in ferry_command("pull", "-o", tmp_path / "4", status=2).stderr


def test_a_ticket_given_as_an_argument_leaves_the_process_list(owner, tmp_path):
    ticket = str(owner.serve())
    command = [sys.executable, "-m", "tensorferry", "pull", ticket, "-o", tmp_path / "copy"]
    with owner.frozen(), subprocess.Popen(command) as pull:
        listed = Path(f"/proc/{pull.pid}/cmdline")
        try:
            eventually(lambda: f"pull\0{'x' * len(ticket)}\0-o" in listed.read_text(), PATIENCE)
        finally:
            pull.kill()


def test_pull_shows_progress_and_makes_a_folder(on_terminal, served, tmp_path):
    path, ticket = served
    shown = on_terminal("pull", ticket, "-o", f"{tmp_path}/new/")
    assert b"Pulling [" in shown and b" 46%" in shown and b"100%" in shown
    assert (tmp_path / "new/model.safetensors").read_bytes() == path.read_bytes()


def test_a_program_fetches_tensors_with_the_same_ticket(engine, served):
    tensor = np.asarray(engine.fetch(served[1], names=["w"])["w"])
    assert_same(tensor, pattern(3 + NBYTES)[3:].view(np.int32))
    assert tensor.flags.aligned


def test_shards_arrive_as_one_file_and_a_failed_pull_keeps_it(ferry_command, tmp_path):
    write_shard(tmp_path / "1", a=1, b=9)
    write_shard(tmp_path / "2", b=2)
    copy = tmp_path / "copy"
    with serving(write_index(tmp_path / "model.safetensors.index.json", a="1", b="2")) as ticket:
        ferry_command("pull", ticket, "-o", copy)
    error = ferry_command("pull", ticket, "-o", copy, status=1).stderr
    assert "127.0.0.1" in error and "Traceback" not in error
    assert firsts(load_file(copy)) == {"a": 1, "b": 2}


def test_pull_reaches_another_host(hosts, tmp_path):
    there, here = map(launcher, hosts)
    source = write_shard(tmp_path / "source", a=1)
    with serving(source, "--address", "0.0.0.0:0", "--advertise", IPV4[0], prefix=there) as ticket:
        pull = [sys.executable, "-m", "tensorferry", "pull", ticket, "-o", tmp_path]
        assert "over tcp" in subprocess.check_output([*here, *pull], text=True)
    assert (tmp_path / "model.safetensors").read_bytes() == source.read_bytes()


def test_a_folder_arrives_with_its_other_files_and_transformers_opens_it(ferry_command, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with serving(smollm_folder()) as ticket:
        ferry_command("pull", ticket, "-o", f"{tmp_path}/copy/")
    prompt = AutoTokenizer.from_pretrained(tmp_path / "copy")("One, two,", return_tensors="pt")
    logits = AutoModelForCausalLM.from_pretrained(tmp_path / "copy")(**prompt).logits
    assert AutoTokenizer.from_pretrained(smollm_folder()).decode(logits[0, -1].argmax()) == " three"


def test_only_a_models_own_files_are_served(ferry_command, tmp_path):
    source, kept = (
        tmp_path / "source",
        ["additional_chat_templates/tools.jinja", "config.json", "empty"],
    )
    for name in [*kept, ".env", "optimizer.pt", "pytorch_model.bin", "checkpoint-5/config.json"]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("" if name == "empty" else name)
    write_shard(source / "model.safetensors", a=1)
    with serving(source) as ticket:
        ferry_command("pull", ticket, "-o", f"{tmp_path}/copy/")
    files = [path for path in sorted((tmp_path / "copy").rglob("*")) if path.is_file()]
    assert [str(path.relative_to(tmp_path / "copy")) for path in files] == [
        *kept,
        "model.safetensors",
    ]
    assert files[1].read_text() == "config.json"


def test_a_pull_that_cannot_write_one_file_replaces_none(ferry_command, tmp_path):
    for value, folder in enumerate([tmp_path / "copy", tmp_path / "source"]):
        folder.mkdir()
        write_shard(folder / "model.safetensors", a=value)
        (folder / "config.json").write_text(str(value))
    (tmp_path / "source/vocab.txt").touch()
    (tmp_path / "copy/vocab.txt").mkdir()
    with serving(tmp_path / "source") as ticket:
        ferry_command("pull", ticket, "-o", tmp_path / "copy", status=1)
        assert "end PATH with /" in ferry_command("pull", ticket, "-o", tmp_path / "file").stderr
    assert (tmp_path / "copy/config.json").read_text() == "0"
    assert firsts(load_file(tmp_path / "copy/model.safetensors")) == {"a": 0}


@pytest.mark.parametrize(
    "name", ["../escaped", "a/../../escaped", "{}/escaped", "link/escaped", ".hidden", "a\0"]
)
def test_no_name_from_the_peer_leads_outside_the_folder(ferry_command, engine, tmp_path, name):
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/link").symlink_to(tmp_path)
    tree = {
        "weights": pattern(9),
        "others": {name.format(tmp_path): pattern(3)},
        "name": "model.safetensors",
    }
    head = Share(engine, {}, extras={"files": str(engine.share(tree).ticket)})
    assert "outside" in ferry_command("pull", head.ticket, "-o", tmp_path / "copy", status=1).stderr
    assert os.listdir(tmp_path) == ["copy"] and os.listdir(tmp_path / "copy") == ["link"]


def test_hosts_that_pull_at_once_relay_to_each_other(hosts, served, tmp_path):
    def sent_by(host):
        counter = [*host.launcher, "cat", "/sys/class/net/wire/statistics/tx_bytes"]
        return int(subprocess.check_output(counter))

    with switched_hosts(4, "150mbit") as (origin, *others):
        with serving(served[0], "--address", f"{origin.ip}:0", prefix=origin.launcher) as ticket:
            pull = [sys.executable, "-m", "tensorferry", "pull", ticket, "-o"]
            pulls = [
                subprocess.Popen([*each.launcher, *pull, tmp_path / each.ip]) for each in others
            ]
            assert [each.wait() for each in pulls] == [0] * 3
        assert sent_by(origin) < 2 * NBYTES
    assert all((tmp_path / each.ip).read_bytes() == served[0].read_bytes() for each in others)


def test_bad_input_is_named(ferry_command, engine, tmp_path):
    assert "holds no safetensors file" in ferry_command("serve", tmp_path, status=1).stderr
    for ticket, cause in [("nonsense", "ticket"), (engine.share({}).ticket, "tensorferry serve")]:
        assert cause in ferry_command("pull", ticket, "-o", tmp_path / "copy", status=1).stderr
    assert os.listdir(tmp_path) == []
