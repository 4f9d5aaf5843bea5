"""Damage that tends to get past a parser's first checks."""

import re

EDGES = [0, 1, 2, 3, 7, 64, 255, 4097, 1 << 16, 1 << 20, 1 << 31, 1 << 32, 1 << 62, 1 << 63]
WORDS = [
    *(b"%d" % (sign * edge) for edge in EDGES for sign in (1, -1)),
    *b'null true 0.5 1e999 NaN "" "O" "V0" "<U1" "(2,)i1" "\\ud800" [] [[]] {} [0,0]'.split(),
    b"9" * 30,
    b"[" + b"1," * 70 + b"1]",
    "\N{SUPERSCRIPT TWO}".encode(),
]
TOKEN = re.compile(rb'"[^"\n]*"|[%@]?[\w.-]+')
GROUP = re.compile(rb"\[[^][]*\]|\{[^{}]*\}|[^\n]+\n")


def mutate(data, random, textual):
    for _ in range(random.choice([1, 1, 2, 4])):
        change = change_a_token if textual and random.random() < 0.9 else change_bytes
        data = change(data, random)
    return data


def change_a_token(data, random):
    found = list(random.choice([TOKEN, TOKEN, GROUP]).finditer(data))
    if not found:
        return data
    old, other = random.choice(found), random.choice(found)[0]
    digits = re.sub(rb"\d+", b"%d" % random.choice(EDGES), old[0], count=1)
    new = random.choice([random.choice(WORDS), random.choice(WORDS), other, digits, b""])
    return data[: old.start()] + new + data[old.end() :]


def change_bytes(data, random):
    at, width = random.randrange(len(data) + 1), random.choice([1, 2, 4, 8])
    head, tail = data[:at], data[at + width :]
    match random.randrange(8):
        case 0:
            return head
        case 1:
            return head + tail
        case 2:
            return head + data[random.randrange(at + 1) :]
        case 3:
            return head + random.randbytes(width) + tail
    number = random.choice([1, -1]) * random.choice(EDGES) - random.randrange(2)
    return head + (number % (1 << 8 * width)).to_bytes(width, "little") + tail
