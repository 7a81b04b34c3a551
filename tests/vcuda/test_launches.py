import gzip
import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vcuda.common.errors import UserError
from vcuda.replay import launches
from vcuda.replay.launches import Launch, read_launches, write_launches

HEADER = "host_us,call,function,blocks,card_us\n"
LIST = HEADER + "5.0,memset,,,2.3\n6.9,kernel,3,6272,10.5\n134.6,wait,,,0.0\n"
ROWS = [
    Launch(5.0, "memset", 0, 0, 2.3),
    Launch(6.9, "kernel", 3, 6272, 10.5),
    Launch(134.6, "wait", 0, 0, 0.0),
]
WAIT = Launch(0, "wait", 0, 0, 0)


def event(category, name, number, start, length, **details):
    details = {"correlation": number, **details}
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "args": details}


def call(number, start, length, name="cudaLaunchKernel", category="cuda_runtime"):
    return event(category, name, number, start, length)


def kernel(number, length, name="add", grid=(2, 3, 1), **details):
    return event("kernel", name, number, 1000 + number, length, grid=grid, **details)


@pytest.fixture
def read(tmp_path):
    def read_one(content, name="file"):
        if isinstance(content, list):
            content = json.dumps({"schemaVersion": 1, "traceEvents": content})
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(data)
        return read_launches(tmp_path / name)

    return read_one


@pytest.mark.parametrize(
    "text",
    [
        LIST,
        "\ufeff" + LIST.replace("\n", "\r\n"),
        LIST.replace(",", ", ").replace("\n", "\n\n") + ",,,,\n",
        LIST.upper().rstrip(),
        LIST.replace(",", ";"),
        LIST.replace(",", "\t"),
        LIST.replace("3,6272", "3.0,6272.0").replace(",0.0", ","),
        "".join(f"note,{','.join(reversed(line.split(',')))}\n" for line in LIST.split()),
    ],
)
def test_a_list_is_read_however_it_was_saved(read, text):
    assert read(text) == ROWS


times = st.integers(0, 10**12).map(lambda nanoseconds: nanoseconds / 1000)
counts = st.integers(0, 2**63 - 1)
kernels = st.builds(Launch, times, st.just("kernel"), counts, counts, times)
others = st.builds(Launch, times, st.sampled_from(launches.CALLS), st.just(0), st.just(0), times)


@given(kernels, st.lists(kernels | others), st.sampled_from(["a.csv", "a.csv.gz"]))
def test_what_is_written_reads_back(tmp_path_factory, first, rest, name):
    path = tmp_path_factory.getbasetemp() / name
    write_launches(path, [first, *rest])
    assert read_launches(path) == [first, *rest]


def test_only_kernels_are_written_with_a_function_and_blocks(tmp_path):
    write_launches(tmp_path / "list.csv", ROWS)
    assert (tmp_path / "list.csv").read_text() == LIST


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: the header is ''"),
        ("My list\n" + LIST, "line 1: the header is 'my list'.*starts host_us,call"),
        (LIST.replace(",", ";").replace(".", ","), "line 2: host_us is '5,0'.*such as 12.5"),
        (LIST.replace("blocks", "call"), "line 1: the header"),
        (HEADER + "1,wait,,,0\n", "no row uses the card"),
        (LIST + "\n1,launch,,,1\n", "line 6: call is 'launch'; give one of kernel, memset"),
        (LIST + "1,5,kernel,0,1,2\n", "line 5: it has 6 cells .* a point for decimals"),
        (LIST + "-1,kernel,0,1,2\n", "line 5: host_us is '-1'; give microseconds"),
        (LIST + "1,kernel,0,1,nan\n", "line 5: card_us is 'nan'"),
        (LIST + "1,kernel,0,1,1e10\n", "line 5: card_us is '1e10'"),
        (LIST + "1,kernel,0,1,\n", "line 5: card_us is ''"),
        (LIST + "1,kernel,add,1,2\n", "line 5: function is 'add'; give a whole number"),
        (LIST + "1,kernel,0,6.272,2\n", "line 5: blocks is '6.272'"),
        (LIST + "1,kernel,0,1.000,2\n", "line 5: blocks is '1.000'"),
        (LIST + f"1,kernel,0,{'9' * 19},2\n", "line 5: blocks is '999"),
        (LIST + '1,"kernel,0,1,2\n', "line 5 is not CSV"),
    ],
)
def test_a_faulty_list_is_refused_by_line(read, text, message):
    with pytest.raises(UserError, match=f"file: {message}"):
        read(text)


TRACE = [
    {"ph": "M", "name": "process_name", "args": {"name": "python"}},
    event("cpu_op", "aten::add", 1, 90, 50),
    call(1, 100, 4, "cudaMemsetAsync"),
    event("gpu_memset", "Memset (Device)", 1, 110, 2),
    call(2, 105, 1, "cudaStreamIsCapturing"),
    call(3, 110, 5),
    kernel(3, 7.5, stream=7),
    call(4, 120, 6, "cuLaunchKernelEx", "cuda_driver"),
    kernel(4, 20, "triton_poi", (128, 1, 1), stream=13),
    call(5, 130, 3),
    kernel(5, 900, "ncclDevKernel_AllReduce"),
    call(6, 140, 2),
    kernel(6, 7),
    call(7, 150, 3, "cudaMemcpyAsync"),
    event("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 7, 160, 1),
    call(8, 155, 3, "cudaMemcpyAsync"),
    event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 8, 170, 3),
    call(9, 160, 500, "cudaMemcpyAsync"),
    event("gpu_memcpy", "Memcpy DtoH (Device -> Pageable)", 9, 650, 2),
    call(10, 661, 9, "cudaStreamSynchronize"),
    {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": 3, "ts": 110},
]
REDUCED = [
    Launch(4, "memset", 0, 0, 2),
    Launch(11, "kernel", 0, 6, 7.5),
    Launch(11, "kernel", 1, 128, 20),
    Launch(16, "kernel", 0, 6, 7),
    Launch(11, "copy", 0, 0, 1),
    Launch(5, "upload", 0, 0, 3),
    Launch(2, "download", 0, 0, 2),
    Launch(1, "wait", 0, 0, 0),
]


def test_a_trace_is_reduced_to_one_stream_without_nccl(read):
    assert read(TRACE) == read(TRACE[::-1]) == read(json.dumps(TRACE)) == REDUCED


def test_a_gzipped_trace_with_the_old_categories_gives_the_same(read):
    old = {"kernel": "Kernel", "gpu_memset": "Memset", "gpu_memcpy": "Memcpy"}
    old |= {"cuda_runtime": "Runtime", "cuda_driver": "Runtime"}
    events = [each | {"cat": old.get(each.get("cat"))} for each in TRACE]
    assert read(gzip.compress(json.dumps({"traceEvents": events}).encode()), "a.json.gz") == REDUCED


def test_names_with_raw_control_characters_and_bad_bytes_are_taken(read):
    assert read(json.dumps(TRACE).encode().replace(b"aten::add", b"a\t\xff")) == REDUCED


def test_a_graph_is_one_kernel_of_its_total_time(read):
    def graph(number, start):
        fill = event("gpu_memset", "Memset (Device)", number, 0, 1)
        nodes = [fill, kernel(number, 10), kernel(number, 20, "gemm", (50, 1, 1))]
        return [call(number, start, 30, "cudaGraphLaunch"), *nodes]

    assert read([*graph(1, 0), call(2, 40, 5), kernel(2, 10), *graph(3, 50)]) == [
        Launch(30, "kernel", 0, 50, 31),
        Launch(15, "kernel", 1, 6, 10),
        Launch(35, "kernel", 0, 50, 31),
        WAIT,
    ]


def test_a_drivers_call_inside_the_runtimes_counts_once(read):
    inner = call(1, 2, 3, "cuLaunchKernel", "cuda_driver")
    assert read([call(1, 0, 8), inner, kernel(1, 5)]) == [Launch(8, "kernel", 0, 6, 5), WAIT]


def test_work_launched_before_the_profiler_started_takes_no_host_time(read):
    events = [kernel(1, 50), call(2, 0, 40, "cudaDeviceSynchronize"), call(3, 45, 5), kernel(3, 9)]
    assert [(row.host_us, row.call) for row in read(events)] == [
        (0, "kernel"),
        (0, "wait"),
        (10, "kernel"),
        (0, "wait"),
    ]


def test_time_spent_blocked_is_not_host_time(read):
    upload = event("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", 3, 0, 4)
    events = [call(1, 0, 5), call(2, 10, 2000), call(3, 2020, 300, "cudaMemcpy"), call(4, 2330, 5)]
    rows = read([*events, kernel(1, 1), kernel(2, 1), upload, kernel(4, 1)])
    assert [row.host_us for row in rows] == [5, 5, 10, 0, 15, 0]
    assert [row.call for row in rows[2:4]] == ["upload", "wait"]


def test_calls_that_overlap_in_two_threads_are_not_counted_twice(read):
    events = [call(1, 0, 20), call(2, 5, 5), call(3, 22, 3), *(kernel(n, 1) for n in (1, 2, 3))]
    assert [row.host_us for row in read(events)] == [20, 0, 5, 0]


def test_of_several_cards_the_busiest_is_kept(read):
    events = [call(1, 0, 5), kernel(1, 3, device=0), call(2, 10, 5), kernel(2, 40, device=1)]
    assert read(events) == [Launch(5, "kernel", 0, 6, 40), WAIT]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TRACE[:2], "no GPU activity; record it .*ProfilerActivity.CUDA"),
        ([kernel(1, 5)], "none of the calls that launched its work"),
        ('{"nodes": []}', "no list of traceEvents"),
        ('{"traceEvents": [\n{"ph": ', r"not JSON \(.*line 2.*save the trace again"),
        ("[" * 100_000, "nested more than 900 levels"),
        ([kernel(1, 5) | {"args": {}}], "'add' at ts 1001 has no 'correlation'"),
        ([kernel(1, "long")], "'add' at ts 1001 has a field that is not a number"),
        ([kernel(1, 5) | {"args": []}], "not a number"),
        ([kernel(1, -5)], "out of range"),
        ([kernel(1, float("nan"))], "out of range"),
        ([kernel(1, 5, grid=(2**40, 2**40, 1))], "out of range"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_faulty_trace_is_refused_with_the_fix(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_file_that_cannot_be_read_is_refused(read, tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*absent \(No such file"):
        read_launches(tmp_path / "absent")
    for damaged in (LIST, gzip.compress(LIST.encode())[:-12]):
        with pytest.raises(UserError, match="cannot unzip"):
            read(damaged, "list.csv.gz")


def test_the_limits_apply_to_what_a_file_unzips_to(read, monkeypatch):
    monkeypatch.setattr(launches, "LARGEST_FILE", 2**20)
    monkeypatch.setattr(launches, "MOST_VALUES", 1000)
    assert read(gzip.compress(LIST.encode().ljust(2**20, b"\n")), "a.gz") == ROWS
    with pytest.raises(UserError, match="holds more than 1 MiB; record fewer steps"):
        read(gzip.compress(LIST.encode().ljust(2**20 + 1)), "a.gz")
    with pytest.raises(UserError, match="more than 1,000 values"):
        read([[]] * 500)


def test_a_list_is_read_from_inside_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "launches.zip", "w") as archive:
        archive.writestr("bert.csv", LIST)
    assert read_launches(tmp_path / "launches.zip" / "bert.csv") == ROWS
    with pytest.raises(UserError, match=r"holds no jax\.csv; give one of bert\.csv"):
        read_launches(tmp_path / "launches.zip" / "jax.csv")
    (tmp_path / "launches.zip").write_text(LIST)
    with pytest.raises(UserError, match="cannot unzip"):
        read_launches(tmp_path / "launches.zip" / "bert.csv")
