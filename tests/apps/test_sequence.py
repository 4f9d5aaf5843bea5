import os

import numpy as np
import pytest

from tensorferry.apps import AppFileError, Sequence
from tensorferry.compat.npu.runtime import sequence as api

HEADER = [3, 0x12345678, 0x10]
PARAMETER = [0x02000307, 0x2C04, 5]
DESCRIPTOR = [0x06000111, 0, 64, 0, 0, 0, 0x80000000, 0, 0, 0x02000000]
QUEUE = [0x02000000, 0x1D204, 0x80000001]
WAIT = [0x03000000, 0x00010100]
WORDS = HEADER + PARAMETER + DESCRIPTOR + QUEUE + WAIT


def text_of(words):
    return "".join(f"{word:08X}\n" for word in words)


CLEAN = text_of(WORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "some.seq"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Sequence(path, **options)

    return read


def test_a_file_is_split_into_header_and_operations(read):
    sequence = read(CLEAN)
    assert sequence.rtp == [0x5678, 0x1234, 0x10, 0]
    assert sequence.rtp_words == HEADER
    assert sequence.config_words == WORDS[3:]
    assert [each.bin for each in sequence.operations] == [PARAMETER, DESCRIPTOR, QUEUE, WAIT]
    assert [each.str for each in sequence.operations[:2]] == [
        "RTPOp row=3 col=0 bdId=7 addr=0x2c04 value=5",
        "Operation row=1 col=0 bdId=17",
    ]
    assert sequence.mlir_rtps == {(0, 3): {5: sequence.operations[0]}}
    assert sequence.buffer.dtype == np.uint32
    assert sequence.buffer.tolist() == sequence.bin == WORDS


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        "\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("\n", " \t\n  "),
        CLEAN.lower(),
        CLEAN.rstrip(),
        "".join(f"0x{word:x}\n" for word in WORDS).rstrip(),
        "# caf\xe9\n".encode("latin-1") + CLEAN.replace("\n", " # note\n").encode(),
    ],
    ids="crlf cr bom blank spaces lower unterminated 0x comments".split(),  # noqa: SIM905
)
def test_other_spellings_read_the_same(read, content):
    assert read(content).bin == WORDS


@pytest.mark.parametrize("annotated", [False, True])
def test_written_text_reads_back(read, tmp_path, annotated):
    read(CLEAN).txt(tmp_path / "out.txt", annotated=annotated)
    lines = (tmp_path / "out.txt").read_text().splitlines()
    assert lines[2] == ("16 # RTP" if annotated else "0x00000010")
    assert ("# OP RTPOp row=3" in lines[3]) == annotated
    assert Sequence(tmp_path / "out.txt").bin == WORDS


def test_a_later_parse_has_no_placeholders(read):
    assert read(CLEAN, first_parse=False).mlir_rtps == {}


def test_parameter_values_are_checked_and_negative_ones_wrap(read):
    sequence = read(CLEAN)
    write = sequence.operations[0]
    write.value = np.int16(-2)
    assert sequence.buffer[5] == 0xFFFFFFFE
    for value, error in [(1 << 32, ValueError), (-(1 << 31) - 1, ValueError), (1.5, TypeError)]:
        write.value = value
        with pytest.raises(error, match=r"0x2c04 of tile \(0, 3\)"):
            _ = sequence.buffer


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("# nothing\n\n", "empty"),
        (text_of(HEADER[:2]), "line 1: the header claims 3"),
        ("0\n", "line 1: the header claims 0"),
        (text_of(HEADER + PARAMETER[:2]), "line 4: cut off"),
        (text_of(HEADER + DESCRIPTOR[:9]), "line 4: cut off"),
        (CLEAN[:-3], "cut off in the middle of a word"),
        (text_of([1, 0x0E000000]), "line 2: unknown opcode 14"),
        (text_of([1, 0x09000000]), "line 2: opcode 9 .* no known length"),
        ("1\n\n100000000\n", "line 3: .* 32 bits"),
        ("1\n-1\n", "line 2: '-1' is not"),
        ("1\n1_0\n", "line 2: '1_0' is not"),
        ('{"application": 1}\n', "line 1: .* not a hexadecimal"),
        (b"xclbin2\0\xff", "binary data"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, content, cause):
    with pytest.raises(AppFileError, match=f"some.seq.*{cause}"):
        read(content)


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.seq"):
        Sequence(tmp_path / "absent.seq")
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(AppFileError, match="not a regular file"):
            Sequence(path)


def test_the_fields_of_a_first_word():
    word = api.createOpBin(6, api.Coord(row=2, col=1), 9)
    assert word == 0x06010209
    assert (api.ParseTileCoords(word), api.ParseBDId(word)) == ((2, 1), 9)
    assert [api.ParseOpCodeString(op << 24) for op in (2, 6, 9)] == ["SetRTP", "Op6", "Op9"]
    with pytest.raises(RuntimeError, match="opcode 14"):
        api.ParseOpCodeString(14 << 24)
    with pytest.raises(ValueError, match="bdId is 256"):
        api.createOpBin(6, api.Coord(0, 0), 256)
    assert [api.parse_word(text) for text in ("10", "0XfF", " 7\n")] == [16, 255, 7]
    with pytest.raises(ValueError, match="hexadecimal"):
        api.parse_word("ten")


@pytest.mark.parametrize(("row", "kind"), [(0, api.isIT), (1, api.isMT), (2, api.isCT)])
def test_each_row_is_one_kind_of_tile(row, kind):
    assert [test for test in (api.isIT, api.isMT, api.isCT) if test(api.Coord(row, 0))] == [kind]


def test_the_factory_takes_each_opcode_at_its_length():
    lengths = dict(enumerate([1, 9, 3, 2, 11, 10, 10, 11, 11])) | {10: 2, 11: 9, 12: 9, 13: 3}
    for opcode, length in lengths.items():
        words = [opcode << 24, *range(1, 20)]
        operation, rest = api.OperationFactory(words)
        assert (type(operation), operation.words) == (api.Operation, length)
        assert (operation.bin, rest) == (words[:length], words[length:])
    with pytest.raises(RuntimeError, match="no words"):
        api.OperationFactory([])
