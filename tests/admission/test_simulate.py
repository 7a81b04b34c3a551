"""`gpu-admission simulate`, on traces made here."""

import csv
import random
import statistics

import pytest

from admission.main import main
from admission.simulate.replay import REPLAY_POLICIES, Replay, inflate
from admission.simulate.trace import make_node, make_pod, read_nodes, read_pods
from benchmarks._packing_audit import audit
from vcuda.common.errors import UserError
from vcuda.common.sizes import GIB

NODES = "sn,cpu_milli,memory_mib,gpu,model\nsmall,8000,65536,1,T4\nlarge,64000,262144,2,A10\n"
PODS = (
    "name,cpu_milli,memory_mib,num_gpu,gpu_milli\n"
    "wide,16000,1024,2,1000\nhalf,4000,1024,1,500\nweb,1000,512,0,0\ntoo-much,1000,512,1,600\n"
)
SAVED_AS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "capitals": lambda text: text.replace("cpu_milli", "CPU Milli").encode(),
    "blank rows": lambda text: text.replace("\n", "\n\n,,,,\n").encode(),
    "title": lambda text: f"Export für März\n\n{text}".encode("cp1252"),
    "foreign title": lambda text: f"ノード\n{text}".encode("shift_jis"),
    "decimals": lambda text: text.replace("000,", "000.0,").encode(),
}


@pytest.fixture
def simulate(tmp_path, capsys):
    def run(*flags, nodes=NODES, pods=PODS):
        (tmp_path / "nodes.csv").write_text(nodes)
        (tmp_path / "pods.csv").write_text(pods)
        files = [f"--nodes={tmp_path}/nodes.csv", f"--pods={tmp_path}/pods.csv"]
        main(["simulate", *files, *flags])
        return capsys.readouterr().out

    return run


def test_placements_are_written_in_file_order(simulate, tmp_path):
    assert "83.33%" in simulate(f"--placements={tmp_path}/out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[:3] == [["name", "node", "cards"], ["wide", "large", "0 1"], ["half", "small", "0"]]
    assert rows[3][1] and not rows[3][2]
    assert rows[4] == ["too-much", "", ""]


def test_several_policies_are_drawn(simulate, tmp_path):
    printed = simulate("--policy=priced,fgd", "--inflate=1.3", f"--plot={tmp_path}/plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(policy in printed and policy in drawn for policy in ("priced", "fgd"))


def test_a_pod_that_leaves_makes_room(simulate):
    pods = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,creation_time,deletion_time\n"
    pods += "first,1,1,2,1000,0,10\nwhile-full,1,1,2,1000,5,25\nafter,1,1,2,1000,10,20\n"
    assert simulate("--departures", pods=pods).split()[-4:] == ["priced", "2", "1", "50.00%"]


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, way):
    plain, saved = tmp_path / "plain.csv", tmp_path / "saved.csv"
    for read, text in ((read_nodes, NODES), (read_pods, PODS)):
        plain.write_text(text)
        saved.write_bytes(SAVED_AS[way](text))
        assert read(saved) == read(plain)


def test_utf_8_is_never_taken_for_another_encoding(tmp_path):
    (path := tmp_path / "nodes.csv").write_text(NODES.replace("small", "✓✓✓"), "utf-8")
    assert read_nodes(path)[0].name == "✓✓✓"


@pytest.mark.parametrize(
    ("pods", "message"),
    [
        ("", "has no column name"),
        (PODS.replace("num_gpu", "gpus"), "has no column num_gpu"),
        (PODS.replace("16000", '"16,000"'), "line 2: cpu_milli is '16,000'"),
        (PODS.replace("16000", "16,000"), "line 2: more cells than the header"),
        (PODS.replace("1,500", "2,500"), "line 3: num_gpu is 2 and gpu_milli is 500"),
        (PODS.replace("web", '"web'), "check its quotes"),
        (PODS + "Total,1,1,1,1\n", "line 6: this looks like a row of totals"),
        (PODS.split("\n")[0], "lists no pods"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, pods, message):
    (tmp_path / "pods.csv").write_text(pods)
    with pytest.raises(UserError, match=message):
        read_pods(tmp_path / "pods.csv")


@pytest.mark.parametrize(
    "flags", ["--inflate=0", "--policy=best", "--plot=x.doc", "--inflate=2 --departures"]
)
def test_a_bad_flag_gets_one_line(simulate, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        simulate(*flags.split())
    assert len(capsys.readouterr().err.splitlines()) == 1


def workload(seed):
    chance = random.Random(seed)
    kinds = [(2, "T4", 16 * GIB), (4, "A10", 24 * GIB), (8, "A100", 40 * GIB)]
    nodes = [make_node(f"n{n}", 96_000, 512 * GIB, *chance.choice(kinds)) for n in range(30)]
    pods = []
    for n in range(400):
        milli = chance.choice((0, 130, 270, 470, 530, 810, 1000, 1000, 2000))
        memory = chance.choice((2, 6, 20)) * GIB if milli < 1000 else 0
        models = chance.choice(((), (), (), ("T4",), ("A10", "A100"))) if milli else ()
        wishes = {"gpu_memory": memory, "models": models, "times": (n, n + chance.randrange(400))}
        cpu = chance.choice((2000, 8000, 16_000))
        pods.append(make_pod(f"p{n}", cpu, GIB, milli, **wishes))
    return nodes, pods


@pytest.mark.parametrize("departures", [False, True])
@pytest.mark.parametrize("policy", REPLAY_POLICIES)
def test_no_policy_overbooks_or_refuses_a_pod_that_fits(policy, departures):
    nodes, pods = workload(1)
    outcomes = list(Replay(nodes, policy, pods).run(pods, departures=departures))
    assert any(outcome.choice is None for outcome in outcomes)
    audit(nodes, outcomes, departures=departures)


def test_the_audit_catches_both_faults():
    nodes, pods = workload(1)
    outcomes = list(Replay(nodes, "binpack", pods).run(pods))
    whole = next(one for one in outcomes if one.pod.gpu_milli == 1000)
    with pytest.raises(AssertionError, match="overbooks"):
        audit(nodes, [whole, whole])
    with pytest.raises(AssertionError, match="was refused and fits"):
        audit(nodes, [whole._replace(choice=None)])


def test_the_default_policy_packs_better_than_best_fit():
    def allocated(policy, seed):
        nodes, pods = workload(seed)
        nodes, arrivals = inflate(nodes, pods, 1.3, seed)
        return list(Replay(nodes, policy, pods).run(arrivals))[-1].allocated

    ours, theirs = (
        statistics.mean(allocated(policy, seed) for seed in range(4))
        for policy in ("priced", "bestfit")
    )
    assert ours > theirs
