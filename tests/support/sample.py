"""Which cases a conformance test runs on under `--spread`. The choice changes with the commit."""

import contextlib
import hashlib
import subprocess


def sample_of(root):
    """The commit, or a digest of the sources where git cannot tell it."""
    # Without this check, git would answer for a repository that merely encloses the tree.
    if (root / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "rev-parse", "HEAD"]
            done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)
            return done.stdout[:12]
    digest = hashlib.sha256()
    for pattern in ("native/**/*.?pp", "src/**/*.py", "tests/**/*.py"):
        for path in sorted(root.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def is_drawn(sample, test, case_number, spread):
    """True for exactly one in every `spread` consecutive cases of a test."""
    # A CRC is linear, so a new sample would shift many tests alike.
    shift = int.from_bytes(hashlib.sha256(f"{sample} {test}".encode()).digest())
    return (shift + case_number) % spread == 0
