"""The quota, the ledger and the socket's messages: frozen samples, round trips and garbage."""

import contextlib
import os
import struct
import zlib
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vcuda.common.errors import FormatError, UserError
from vcuda.common.sizes import GIB, MIB, format_size, parse_size
from vcuda.common.versions import read_versioned
from vcuda.model.requests import MAX_CONTAINER_CARDS
from vcuda.tenants import pages
from vcuda.tenants.directory import Tenant
from vcuda.tenants.messages import Kind, Message, decode_message, encode_message
from vcuda.tenants.pages import CardQuota, CardUsage, ComputePolicy, Quota

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)

UUID = "GPU-00112233-4455-6677-8899-aabbccddeeff"
QUOTA = Quota((CardQuota(UUID, 50, 7680 * MIB, 80),), ComputePolicy.CAP, managed=True)

# Version 1 of each format, byte for byte. Never change these: add the next version beside them.
QUOTA_1 = (
    bytes.fromhex("56435551 01000000 01000000 01000000 00112233445566778899aabbccddeeff")
    + bytes.fromhex("000000e001000000 32000000 50000000")
    + bytes(31 * 32)
    + bytes.fromhex("01000000")
)
QUOTA_1 += struct.pack("<I", zlib.crc32(QUOTA_1))
LEDGER_1 = (
    bytes.fromhex("5643554c 01000000 01000000 00000000")
    + bytes(4 * 1024)
    + struct.pack("<qqQQQQqQ", 11, 12, 13, 14, 15, 16, 17, 0)
    + bytes(8 * 1024)
)
RECORD_1 = bytes.fromhex("0700 0300 c2412435") + b"abc"
REFUSAL_1 = bytes.fromhex("0100 0300 02000000") + struct.pack("<4Q", 0, 5, 6, 7)


def read_ledger(data):
    descriptor = os.memfd_create("ledger")
    try:
        os.write(descriptor, data)
        return pages.read_ledger(descriptor)
    finally:
        os.close(descriptor)


READERS = [
    (pages.decode_quota, QUOTA_1, 4),
    (read_ledger, LEDGER_1, 4),
    (decode_message, REFUSAL_1, 0),
]


def test_version_1_of_each_format_is_read():
    assert pages.decode_quota(QUOTA_1) == QUOTA
    assert read_ledger(LEDGER_1) == [CardUsage(0, 13, 14, 15, 0)]
    assert decode_message(REFUSAL_1) == Message(Kind.REFUSAL, 2, 0, 5, 6, 7)


def test_what_is_written_is_what_a_running_version_1_library_reads():
    assert pages.encode_quota(QUOTA) == QUOTA_1
    assert len(pages.empty_ledger(1)) == len(LEDGER_1)
    assert encode_message(Message(Kind.REFUSAL, 2, 0, 5, 6, 7)) == REFUSAL_1


def test_a_quota_grows_by_records_after_its_checksum():
    grown = replace(QUOTA, records=((7, b"abc"), (7, b"abc")))
    assert pages.encode_quota(grown) == QUOTA_1 + 2 * RECORD_1
    assert pages.decode_quota(QUOTA_1 + 2 * RECORD_1) == grown
    for damaged in (*(RECORD_1[:cut] for cut in range(1, 11)), RECORD_1[:-1] + b"d", bytes(8)):
        with pytest.raises(FormatError, match="damaged"):
            pages.decode_quota(QUOTA_1 + damaged)


def test_a_request_may_have_as_many_cards_as_a_quota_holds():
    assert MAX_CONTAINER_CARDS == pages.MAX_TENANT_CARDS


def test_each_released_version_of_a_json_format_keeps_its_reader():
    first = msgspec.defstruct("First", [("size", int)])
    second = msgspec.defstruct("Second", [("sizes", list[int])])
    kinds = {1: first, 2: second}
    assert read_versioned("it", '{"version":1,"size":3,"later":0}', kinds) == first(3)
    assert read_versioned("it", '{"version":2,"sizes":[3]}', kinds) == second([3])
    for version in (0, 3):
        with pytest.raises(FormatError, match=f"has version {version} and this release reads 2"):
            read_versioned("it", f'{{"version":{version}}}', kinds)


@pytest.mark.parametrize(
    ("read", "sample", "version_at"), READERS, ids=["quota", "ledger", "message"]
)
def test_a_newer_version_is_refused_by_name(read, sample, version_at):
    with pytest.raises(FormatError, match="has version 2 and this release reads 1"):
        read(sample[:version_at] + b"\2" + sample[version_at + 1 :])


@seeded
@given(st.sampled_from(READERS), st.integers(0, 5000), st.binary(max_size=24), st.booleans())
def test_garbage_is_a_format_error_and_never_passes_for_a_quota(reader, at, garbage, cut):
    read, sample, _ = reader
    at = at % len(sample) if at % 2 else at % 24
    data = sample[:at] + garbage + (b"" if cut else sample[at + len(garbage) :])
    with contextlib.suppress(FormatError):
        read(data)
        assert read is not pages.decode_quota or data == sample


cards = st.builds(
    CardQuota,
    st.uuids().map("GPU-{}".format),
    st.integers(1, 99),
    st.none() | st.integers(1, 2**50),
    st.sampled_from([None, 100]),
)


@seeded
@given(
    st.builds(
        Quota,
        st.lists(cards, min_size=1, max_size=32).map(tuple),
        st.sampled_from(ComputePolicy),
        st.booleans(),
    )
)
def test_a_quota_comes_back_as_it_was_written(quota):
    assert pages.decode_quota(pages.encode_quota(quota)) == quota


@pytest.mark.parametrize(
    "replace", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")]
)
def test_whatever_a_tenant_puts_in_its_ledgers_place_is_refused_and_mended(tmp_path, replace):
    tenant = Tenant(tmp_path / "tenant")
    tenant.prepare("name", QUOTA)
    (tenant.shared / "ledger").unlink()
    replace(tenant.shared / "ledger")
    with pytest.raises(FormatError, match="not a regular file"):
        tenant.usage()
    tenant.prepare("name", QUOTA)
    assert tenant.usage() == [CardUsage(0, 0, 0, 0, 0)]


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("7.5GiB", 7680 * MIB),
        ("512Mi", 512 * MIB),
        (" 2 gib ", 2 * GIB),
        ("8GB", 8 * 10**9),
        ("1B", 1),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@seeded
@given(
    st.text(max_size=12)
    | st.from_regex(r"-?\d{0,22}[.,]?\d{0,3} ?[KkMGTPe]?i?[Bb]?", fullmatch=True)
)
def test_any_text_is_a_size_that_can_be_shown_or_an_error_with_the_fix(text):
    try:
        size = parse_size(text)
    except UserError as error:
        assert "give" in str(error)
    else:
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.01)
