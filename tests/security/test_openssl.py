"""Our declarations of OpenSSL's interface agree with OpenSSL's own headers."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.support.outside import ROOT


def test_each_function_and_constant_is_declared_as_openssl_does():
    if not Path("/usr/include/openssl/ssl.h").exists():
        pytest.skip("needs OpenSSL's headers: install libssl-dev")
    ours = (ROOT / "native/net/openssl.hpp").read_text()
    functions = re.findall(r"^  FERRY_CALL\((\w+),", ours, re.MULTILINE)
    constants = re.findall(r"constexpr int k(\w+) =", ours)
    assert functions and constants
    lines = [
        *(f"#include <openssl/{name}.h>" for name in ("err", "hmac", "ssl")),
        '#include "net/openssl.hpp"',
        "using ferry::OpenSsl, ferry::VendorCall, std::is_same_v;",
        *(
            f"static_assert(is_same_v<decltype(OpenSsl::{name}), "
            f"const VendorCall<decltype({name})>>);"
            for name in functions
        ),
        *(f"static_assert(OpenSsl::k{name} == {name});" for name in constants),
    ]
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'native'}", "-xc++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
