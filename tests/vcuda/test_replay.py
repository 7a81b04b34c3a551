"""`vcuda replay`, as a user types it."""

import gzip
import json

import pytest

from tests.vcuda.test_launches import call, kernel
from tests.vcuda.test_run import RUN, VCUDA, finish, state

__all__ = ["state"]

HEADER = "host_us,call,function,blocks,card_us\n"


@pytest.fixture
def replay(tmp_path):
    def run(rows, *flags):
        (path := tmp_path / "list.csv").write_text(HEADER + rows)
        return finish(*VCUDA, "replay", path, "--seconds", "5", *flags)

    return run


def rows_of(done):
    assert (done.returncode, done.stderr) == (0, "")
    return {row["row"]: row for row in map(json.loads, done.stdout.splitlines())}


def test_it_shows_the_share_from_which_a_program_keeps_its_speed(replay):
    rows = rows_of(replay("8000,kernel,0,128,2000\n", "--core", "10,25", "--json"))
    assert rows["alone, no limiter"]["card_percent"] == pytest.approx(20, abs=0.2)
    assert rows["alone, no limiter"]["median_ms"] == pytest.approx(10, abs=0.1)
    assert rows["share 10"]["speed"] == pytest.approx(0.5, abs=0.02)
    assert rows["share 25"]["speed"] > 0.98


def test_a_gzipped_trace_is_replayed_beside_a_neighbour(tmp_path):
    events = [each for n in range(20) for each in (call(n, 10 * n, 5), kernel(n, 1000))]
    (path := tmp_path / "trace.json.gz").write_bytes(
        gzip.compress(json.dumps({"traceEvents": events}).encode())
    )
    rows = rows_of(finish(*VCUDA, "replay", path, "--core", "70", "--beside", "30", "--json"))
    assert rows["shared, no limiter"]["card_percent"] < 50
    assert rows["share 70"]["card_percent"] == pytest.approx(70, abs=1)


def test_a_long_upload_takes_its_time_and_none_of_the_cards(replay):
    row = rows_of(replay("5,upload,,,20000\n5,kernel,0,1,1000\n", "--core=50", "--json"))[
        "share 50"
    ]
    assert row["median_ms"] == pytest.approx(21, abs=0.3)
    assert row["card_percent"] < 5


def test_the_table_says_that_it_is_simulated_and_when_a_run_was_too_short(replay):
    done = replay("5,kernel,0,1,6000000\n", "--core", "25", "--profile", "plain")
    assert done.stdout.startswith("Simulated plain card")
    assert "raise --seconds" in done.stderr


def test_under_vcuda_run_it_plays_in_real_time_within_the_share():
    command = (*VCUDA, "replay", "training", "--live", "--seconds", "1")
    done = finish(*RUN, "--profile", "h100", "--", *command)
    assert 1 < json.loads(done.stdout)["passes_per_second"] < 0.4 / 0.06, done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("servng", "one of flood, serving, training"),
        ("absent.json", "cannot read absent.json"),
        ("flood --host-scale 2", "leave out --host-scale"),
        ("flood --beside 60 --beside 60", "the neighbours take 120"),
        ("flood --core 50 --beside 60", "add up to 110"),
        ("flood --seconds nan", "give 0.1 to 3600"),
        ("flood --live --core 30", "set its share with `vcuda run`"),
        ("flood --profile a100", "give plain, h100"),
    ],
)
def test_a_mistake_is_refused_with_the_fix(words, message):
    done = finish(*VCUDA, "replay", *words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
