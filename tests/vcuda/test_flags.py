"""Command lines as Go's flag packages read them."""

import pytest

from vcuda.common.errors import UserError
from vcuda.common.flags import FlagParser, with_environment


@pytest.fixture
def parser():
    parser = FlagParser("daemon")
    parser.add_argument("--query-addr", default="localhost")
    parser.add_switch("--share-mode", help="slices")
    parser.add_logging_flags()
    parser.add_version("1.2.3")
    return parser


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["-query_addr", "a", "--query-addr=b_c"], ("b_c", False, 0)),
        (["--share-mode", "-v", "5"], ("localhost", True, 5)),
        (["--share-mode=true", "-share_mode=False", "--v=4", ""], ("localhost", False, 4)),
        (["--query-addr", "", "-logtostderr", "--log_dir=/var/log"], ("", False, 0)),
    ],
)
def test_upstreams_spellings(parser, words, expected):
    options = parser.parse(words)
    assert (options.query_addr, options.share_mode, options.verbosity) == expected


@pytest.mark.parametrize("word", ["--share-mode=yes", "--query", "--v=loud", "stray"])
def test_a_bad_word_points_to_the_help(parser, word):
    with pytest.raises(UserError, match="see daemon --help"):
        parser.parse([word])


@pytest.mark.parametrize("word", ["--version", "--version=raw"])
def test_version(parser, capsys, word):
    with pytest.raises(SystemExit, match="0"):
        parser.parse([word])
    assert capsys.readouterr().out == "daemon 1.2.3\n"


def test_extra_flags_come_last_and_the_log_level_first(parser, monkeypatch):
    monkeypatch.setenv("LOG_LEVEL", "4")
    monkeypatch.setenv("EXTRA_FLAGS", "--query-addr=extra --logtostderr=false")
    options = parser.parse(with_environment(["--query-addr=given"]))
    assert (options.verbosity, options.query_addr) == (4, "extra")
    assert parser.parse(with_environment(["--v=1"])).verbosity == 1


def test_help_leaves_out_what_is_ignored(parser):
    assert "--share-mode" in parser.format_help()
    assert "logtostderr" not in parser.format_help()
