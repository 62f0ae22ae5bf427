"""Import of MIOpenDriver and benchdnn logs as params files."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opstudy.core.errors import UsageError
from opstudy.importers import log
from opstudy.importers.log import import_log, parse_log, read_log
from opstudy.suites.files import ParamsFile

POOL = "MIOpenDriver pool -n 2 -c 5 -H 9 -W 11 -y 3 -x 2 -v 2 -u 1 -p 1 -q 0"
POOL_ID = "2x5x9x11-max-k3x2-s2x1-p1x0"
LSTM = "MIOpenDriver rnn -m lstm -n 3 -k 7 -W 10 -H 6"

EXPECTED_CALL_COUNTS = {
    POOL: {POOL_ID: 1},
    "MIOpenDriver pool": {"100x3x32x32-max-k3-s1": 1},
    "MIOpenDriver pool -W 8 -W 2x3x8x8 --win_h 2 -x 5 -x 2 -m avg_in": {"2x3x8x8-avg_inclusive-k2-s1": 1},
    "MIOpenDriver pool --input 2x3x8x8,192x1x24x3 -m avg": {"2x3x8x8-avg-k3-s1-nhwc": 1},
    "MIOpenDriver pool --input 2x3x8x8,192x64x8x1 -M 1": {"2x3x8x8-max-k3-s1-image": 1},
    "MIOpenDriver pool -W 2x3x8x8,NHWC -I miopenIndexUint32": {"2x3x8x8-max-k3-s1-nhwc-uint32": 1},
    "MIOpenDriver pool -W 2x3x8x8 -z same -v 2 -u 2": {"2x3x8x8-max-k3-s2-ceil": 1},
    "MIOpenDriver pool -W 2x3x8x8 -z valid -p 1 -q 1": {"2x3x8x8-max-k3-s1": 1},
    "MIOpenDriver pool -W 2x3x8x8 -O 2x3x4x4 -v 2 -u 2": {"2x3x8x8-max-k3-s2-ceil": 1},
    "MIOpenDriver rnn -m lstm": {"b4-t1-h32": 1},
    f"{LSTM} -l 3 -r 1 -b 1": {"b3-t7-h6-i10-bias": 2, "b3-t7-h6-i12-bias": 4},
    f"{LSTM} -W 6 -l 2 -p 1": {"b3-t7-h6-skip": 1, "b3-t7-h6": 1},
    f"{LSTM} -n 3,3,1 -k 2": {"b3-t2-h6-i10": 1},
    "MIOpenDriver rnn_seqfp16 -m lstm --batch_size 2 -K 10,10": {"b2-t10-h32": 1},
    "MIOpenDriver rnn -m relu -b 1": {"b4-i32-h32-relu": 1},
    "MIOpenDriver adam -d 6x7 -1 0.5 -2 0.75 -e 1e-06 -i 5": {"6x7-b0.5x0.75-eps1e-06": 1},
    "MIOpenDriver ampadamw -d 9 -W 0.5 -a 1 -i 2 -f 1": {
        "9-steps2-wd0.5-decoupled-amsgrad-skip1x2-grad_scale65536": 1
    },
    "benchdnn --pool ic4_ih9kh3sh2": {"2x4x9x9-max-k3-s2": 1},
    '--pool --tag=acdb --mb=5 ic4ih9oh9kh3n"a b|c"': {"5x4x9x9-max-k3-s1-p1-nhwc": 1},
    "--pool --alg=AVG_NP ic4ih8oh4kh3sh2ph0_iw9kw2dw1": {"2x4x8x9-avg-k3x2-s2x1-d1x2-ceil": 1},
    "--pool --dir=FWD_D,BWD_D --alg=max,avg_p ic4iw9kw3": {
        "2x4x1x9-max-k1x3-s1": 1,
        "2x4x1x9-avg_inclusive-k1x3-s1": 1,
    },
    "--pool --alg=avg_np ic4ih3kh3 --reset ic5ih3kh3": {"2x4x3x3-avg-k3-s1": 1, "2x5x3x3-max-k3-s1": 1},
    "--concat --stag=aBx16b:nhwc --dtag=nchw 2x3x4x4:2x0x4x4": {"2x3x4x4+2x0x4x4-nChw16c+nhwc-to_nchw": 1},
    '--concat --sdt=s8 --ddt=s8 --axis=0 --stag=ab:ab 3x5:4x5_n"x1"': {"3x5+4x5-axis0": 1},
    "--rnn --alg=VANILLA_LSTM --flags= --direction=concat l2t5mb3sic8": {"b3-t5-h8-bias": 4},
    "--rnn --activation=TANH --mb=7 sic8slc4dhc8": {"b7-i4-h8-tanh": 1},
}
EXPECTED_REASONS = {
    "MIOpenDriver convfp16 -n 1": "no family",
    "MIOpenDriver pool -d 3": "3-D",
    "MIOpenDriver pool -W 1x2x8x8x8": "3-D",
    "MIOpenDriver pool -W 1x1x2x2": "larger than the padded input",
    "MIOpenDriver pool -W 1x1x64x64 -M 1 -I miopenIndexUint8": "cannot hold",
    f"{POOL} -y": "no value",
    f"{POOL} -y three": "needs an integer",
    f"{POOL} --fancy 1": "not a flag of this op",
    f"{LSTM} -n 3,3,2": "differ in length",
    f"{LSTM} -m gru": "no gru",
    f"{LSTM} -m tanh": "whole sequence",
    f"{LSTM} -p 1": "skip mode",
    "MIOpenDriver adam -l nan": "finite",
    "MIOpenDriver adam -l 0,5": "lr: input should be a valid number",
    "--pool --dt=s8 ic4ih9kh3": "no dtype int8",
    "--pool --tag=nChw8c ic4ih9kh3": "no layout",
    "--pool ic4ih9oh3kh3ph0": "different padding",
    "--pool --alg=avg_p ic4ih8oh4kh3sh2ph0": "extra padding",
    "--pool --attr-post-ops=relu ic4ih9kh3": "attr-post-ops",
    "--pool --batch=shapes": "not opened",
    "--concat --sdt=bf16 --dtag=ab 2x3:2x4": "converts",
    "--concat --sdt=bf16 --ddt=f16 --dtag=any 2x3:2x4": "converts",
    "MIOpenDriver pool -H 2\n7 -W 27": "'7' is not",
    "--concat --attr-scales=msrc0:common:2 2x3:2x4": "attr-scales",
    "--rnn --alg=VANILLA_LSTM --with-peephole=true t2mb2sic8": "peephole",
    "./benchdnn --conv ic3ih9oc4kh3": "no family",
    "mb2ic4ih9kh3": "no --pool",
}


def get_call_counts(suite):
    return {case.id: case.calls for cases in suite.cases.values() for case in cases}


def load_cases(path, suite="imported"):
    file = ParamsFile(path)
    return {family: file.load_suite(family, suite).cases for family in file.families}


@pytest.fixture
def log_file(tmp_path):
    path = tmp_path / "café run.log"
    path.write_text(f"{POOL}\n")
    return path


@pytest.mark.parametrize("line", EXPECTED_CALL_COUNTS)
def test_command_is_parsed_into_cases(line):
    suite = parse_log(line, "log")
    assert (get_call_counts(suite), suite.left_out) == (EXPECTED_CALL_COUNTS[line], [])


@pytest.mark.parametrize("line", EXPECTED_REASONS)
def test_unsupported_command_is_listed_with_line_and_reason(line):
    suite = parse_log(f"starting\n{line}\n", "log")
    (remark,) = suite.left_out
    assert not suite.cases
    assert remark.places == ("line 2",)
    assert EXPECTED_REASONS[line] in remark.reason


@pytest.mark.parametrize(
    "line",
    [
        f"MIOpen(HIP): Command [Pooling_logging_cmd] ./bin/{POOL} -t 1",
        f"[rank3]: 140 MIOpen(HIP) 0.25: Command [f] \x1b[32m{POOL}\x1b[0m",
        "C:\\rocm\\" + POOL.replace("Driver", "Driver.exe"),
        f"$ {POOL} 2>&1 | tee out.txt",
        f"It fails with `{POOL}` every time.",
        f'{{"message": "{POOL}"}}',
        POOL.replace(" -y", " \\\n    -y"),
        POOL.replace(" 3", " `\n    3"),
        POOL.replace(" -y", " ^\n    -y"),
        POOL.replace(" -y", "\n\n  --win_h"),
        "> " + POOL.replace(" -y", "\n> -y"),
        "12:00:09 INFO ./bin/" + POOL.replace(" -y", "\n12:00:10 INFO -y"),
        POOL.replace("MIOpenDriver", "\x1b[32m\x1b[K7\x1b[m\x1b[K:\x1b[01;31m\x1b[KMIOpenDriver\x1b[m\x1b[K"),
        "3:PASSED (2 ms) __REPRO: --engine=gpu --pool mb2ic5_ih9kh3sh2ph1_iw11kw2",
        "12:00:01 run: --pool mb2ic5_ih9kh3sh2ph1_iw11kw2",
    ],
)
def test_prefixes_and_unrelated_lines_are_ignored(line):
    suite = parse_log(f"MIOpenDriver is built\n-----\n{line}\ncelery --pool solo\nloss 0.3\n", "log")
    assert (get_call_counts(suite), suite.left_out) == ({POOL_ID: 1}, [])


@pytest.mark.parametrize(
    "command", [line for line in EXPECTED_CALL_COUNTS if line.startswith("MIOpenDriver")]
)
def test_command_wrapped_at_any_width_gives_the_same_cases(command):
    for width in range(1, len(command)):
        lines = textwrap.wrap(command, width, break_long_words=False, break_on_hyphens=False)
        suite = parse_log("\n".join([*lines, "loss 0.3", "ls -l"]), "log")
        assert (get_call_counts(suite), suite.left_out) == (EXPECTED_CALL_COUNTS[command], [])


@pytest.mark.parametrize("separator", [" && ./", "; ", " || ", " > a.txt & ", "` and `", '", "'])
def test_every_command_on_a_line_is_read(separator):
    suite = parse_log(separator.join([POOL, "benchdnn --concat 2x3:2x4", LSTM, POOL]), "log")
    assert (get_call_counts(suite), suite.left_out) == ({POOL_ID: 2, "2x3+2x4": 1, "b3-t7-h6-i10": 1}, [])


@pytest.mark.parametrize(("options", "change_count"), [("", 0), ("--ddt=bf16", 0), ("--ddt=f32", 1)])
def test_concat_without_dtag_has_the_source_dtype(options, change_count):
    suite = parse_log(f"benchdnn --concat --sdt=bf16 {options} 2x3:2x4", "log")
    assert (get_call_counts(suite), suite.dtypes) == ({"2x3+2x4": 1}, {"concat": ["bfloat16"]})
    assert (suite.left_out, len(suite.changed)) == ([], change_count)


def test_repeated_records_of_one_call_count_once():
    stdout_line = LSTM.removeprefix("MIOpenDriver ")
    step = f"{POOL} -F 1\n{POOL} -F 2\n{LSTM} -F 1\n{stdout_line} -F 1\n{LSTM} -F 2\n{LSTM} -F 4\n"
    assert get_call_counts(parse_log(step * 3, "log")) == {POOL_ID: 3, "b3-t7-h6-i10": 3}
    assert get_call_counts(parse_log(stdout_line, "log")) == {"b3-t7-h6-i10": 1}


def test_options_persist_in_batch_file_and_reset_at_repro_line():
    batch = "--pool\n--alg=avg_np # why\n# ic9ih3kh3\nic1ih3kh3\n--mb=4\nic2ih3kh3\n"
    suite = parse_log(f"{batch}0:PASSED __REPRO: --pool ic3ih3kh3", "log")
    assert list(get_call_counts(suite)) == ["2x1x3x3-avg-k3-s1", "4x2x3x3-avg-k3-s1", "2x3x3x3-max-k3-s1"]


def test_inexact_case_is_reported():
    suite = parse_log(f"MIOpenDriver pool -W 2x3x8x8,400x100x10x1\n{LSTM} -l 2 -U 1 -P 0.5", "log")
    for remark in ("line 1: pool: an input that is neither dense", "line 2: rnn: the dropout"):
        assert remark in suite.to_yaml()


def test_saved_file_contains_cases_and_run_commands(log_file, tmp_path):
    log_file.write_text("\n".join([*EXPECTED_CALL_COUNTS, *EXPECTED_REASONS]))
    out = tmp_path / "new directory" / "bug.yaml"
    summary = import_log(log_file, out)
    assert load_cases(out) == read_log(log_file).cases
    assert f"opstudy run adam --params '{out}' --dtype float32 --dtype amp" in summary
    assert "#   opstudy run lstm --params bug.yaml --dtype float32 --dtype float16" in out.read_text()
    assert str(tmp_path) not in out.read_text()


def test_bom_crlf_and_invalid_bytes_are_ignored(log_file):
    expected = import_log(log_file)
    log_file.write_bytes(f"{POOL}\r\n".encode("utf-8-sig") + b"caf\xe9\r\n")
    assert import_log(log_file) == expected


def test_utf16_log_is_rejected_with_the_cause(log_file):
    log_file.write_text(POOL, encoding="utf-16")
    with pytest.raises(UsageError, match="UTF-16"):
        import_log(log_file)


def test_existing_file_is_replaced_only_with_overwrite(log_file, tmp_path):
    out = tmp_path / "mine.yaml"
    out.write_text("my edits")
    with pytest.raises(UsageError, match="--overwrite"):
        import_log(log_file, out)
    assert out.read_text() == "my edits"
    import_log(log_file, out, overwrite=True)
    import_log(log_file, out)
    assert list(load_cases(out)) == ["pooling"]
    with pytest.raises(UsageError, match="the log itself"):
        import_log(log_file, log_file, overwrite=True)


def test_invalid_paths_and_logs_without_cases_raise_usage_error(log_file, tmp_path):
    for arguments in [(tmp_path / "absent",), (tmp_path,), (log_file, tmp_path), (log_file, log_file / "x")]:
        with pytest.raises(UsageError):
            import_log(*arguments)
    log_file.write_text("MIOpenDriver conv -n 1")
    with pytest.raises(UsageError, match="line 1: conv"):
        import_log(log_file, tmp_path / "none.yaml")
    assert not (tmp_path / "none.yaml").exists()


def test_exceeded_limit_is_named_in_the_error(log_file):
    with log_file.open("wb") as file:
        file.truncate(log.MAX_LOG_BYTES + 1)
    with pytest.raises(UsageError, match="64 MiB"):
        import_log(log_file)
    size_list = ",".join(map(str, range(1, 100)))
    with pytest.raises(UsageError, match="line 1: more than 100,000"):
        parse_log(f"--rnn --l={size_list} --t={size_list} --mb={size_list} sic8", "log")
    with pytest.raises(UsageError, match="more than 5,000 distinct"):
        parse_log(f"--rnn --alg=VANILLA_LSTM --t={size_list} --mb={size_list} sic8", "log")


TOKENS = sorted({token for line in (*EXPECTED_CALL_COUNTS, *EXPECTED_REASONS) for token in line.split()})
EDGE_TOKENS = [
    "0",
    "-1",
    "9" * 15,
    "9" * 5000,
    "x",
    ",",
    ":",
    "=",
    '"',
    "\\",
    "\n",
    "\x00",
    "\x85",
    "²",
    "1e999",
]


@st.composite
def generate_mutated_command(draw):
    line = draw(st.sampled_from([*EXPECTED_CALL_COUNTS, *EXPECTED_REASONS]))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(line)))
        patch = draw(
            st.sampled_from(EDGE_TOKENS) | st.sampled_from(TOKENS).map(" {} ".format) | st.text(max_size=3)
        )
        line = line[:start] + patch + line[start + draw(st.integers(0, 2)) :]
    return line


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(generate_mutated_command().map(str.encode) | st.binary(max_size=20), max_size=4))
def test_any_log_gives_cases_or_usage_error(tmp_path_factory, lines):
    path, out = (tmp_path_factory.getbasetemp() / name for name in ("fuzz.log", "fuzz.yaml"))
    path.write_bytes(b"\n".join(lines))
    try:
        import_log(path, out, overwrite=True)
    except UsageError as error:
        assert "fuzz.log" in str(error)
    else:
        assert load_cases(out) == read_log(path).cases
