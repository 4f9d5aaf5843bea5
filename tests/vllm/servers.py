"""Real vLLM servers on a CPU.

Each test gives its servers fixed ports below the kernel's own range. A free port that was found by
probing could be taken during the minute in which a server starts.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import psutil

# Every wait is for a condition, so this only bounds how long a fault takes to show.
PATIENCE = 900

_ON_A_CPU = [
    *("--dtype", "float32", "--enforce-eager", "--compilation-config", '{"custom_ops": ["none"]}'),
    *("--max-model-len", "512", "--max-num-batched-tokens", "512", "--max-num-seqs", "4"),
    *("--block-size", "32", "--kv-cache-memory-bytes", str(128 << 20)),
]


class Server:
    """It starts in the background. What it prints is shown if the test fails."""

    def __init__(self, model, port, *options, launcher=(), **variables):
        self.url = f"http://127.0.0.1:{port}"
        serve = ["-m", "vllm.entrypoints.cli.main", "serve", model, *_ON_A_CPU, *options]
        self._process = subprocess.Popen(
            [sys.executable, *launcher, *serve, "--host", "127.0.0.1", "--port", str(port)],
            env=os.environ | {"VLLM_ENGINE_READY_TIMEOUT_S": str(PATIENCE)} | variables,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def kill(self):
        """With its engine's process, which holds the KV cache."""
        if self._process.returncode is None:
            children = psutil.Process(self._process.pid).children(recursive=True)
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            assert psutil.wait_procs(children, PATIENCE)[1] == []

    def wait_until_ready(self):
        deadline = time.monotonic() + PATIENCE
        while True:
            with contextlib.suppress(urllib.error.URLError, ConnectionError):
                return self.request("/health")
            assert self._process.poll() is None, f"the server at {self.url} has exited"
            assert time.monotonic() < deadline, f"the server at {self.url} has not come up"
            time.sleep(0.2)

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=PATIENCE) as reply:
            return reply.read().decode()

    def complete(self, prompt, max_tokens=10, **options):
        greedy = {"temperature": 0, "max_tokens": max_tokens, "return_token_ids": True}
        return json.loads(self.request("/v1/completions", {"prompt": prompt} | greedy | options))

    def metric(self, name, label=""):
        lines = self.request("/metrics").splitlines()
        samples = [line for line in lines if line.startswith(f"vllm:{name}{{") and label in line]
        assert samples, f"the server has no metric {name} with {label}"
        return sum(float(sample.split()[-1]) for sample in samples)


def tokens_of(completion):
    return completion["choices"][0]["token_ids"]
