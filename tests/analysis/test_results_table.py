"""Tests of reading results tables from other tools."""

import re
import shlex
from functools import cache
from itertools import product
from pathlib import Path

import pandas as pd
import pytest

from cfg_core.analysis.analysis import Analysis
from cfg_core.analysis.curves import get_variant_columns
from cfg_core.analysis.tables.headers import HEADER_ALIASES
from cfg_core.analysis.tables.reading import read_results_table
from cfg_core.config.loading import parse_overrides
from cfg_core.errors import InputError

BASE_HEADER = "p,w,fid,accuracy"
BASE_CSV = f"{BASE_HEADER}\n0.1,1,9.5,0.8\n0.1,1.5,4.25,0.92\n0.2,1,9.75,0.8\n0.2,1.5,5.5,0.91\n"
BASE_MARKDOWN = """| p | w | FID | Acc. |
|:--|---|----:|:---:|
| 0.1 | 1 | 9.5 | 0.8 |
| 0.1 | 1.5 | **4.25** | 0.92 |
| 0.2 | 1 | 9.75 | 0.8 |
| 0.2 | 1.5 | <u>5.5</u> | 0.91 |
"""


def write_table(table, encoding="utf-8"):
    """Write `table`, which is text or a data frame, to table.csv, and return that path."""
    text = table if isinstance(table, str) else table.to_csv(index=False)
    Path("table.csv").write_bytes(text.encode(encoding))
    return Path("table.csv")


def parse_table(table, **options):
    return read_results_table(write_table(table), **options)[0]


def compute_verdict(table, **options):
    return Analysis.from_table(write_table(table), **options).verdict.to_json()


def get_error_message(table, **options):
    """Return the message of the InputError that reading `table` raises."""
    with pytest.raises(InputError) as error:
        parse_table(table, **options)
    return str(error.value)


def parse_suggestions(message):
    """Return the arguments that `message` suggests, each parsed as by a shell and then by the command line."""
    arguments = re.findall(r"'(?:settings|columns\.\w+)=.*?'(?=[ ,;]|$)|columns\.\w+=[\w./]*\w", message)
    return [parse_overrides(shlex.split(argument)) for argument in arguments]


def append_column(name, *values):
    """Return `BASE_CSV` with an additional column."""
    return "".join(f"{line},{value}\n" for line, value in zip(BASE_CSV.split(), [name, *values], strict=True))


def build_runs_table(**columns):
    """Return a table of two models and three seeds, with `columns` prepended. The model "big" has lower FIDs."""
    table = pd.DataFrame(product(["small", "big"], range(3), [0, 1, 2, 3]), columns=["model", "seed", "w"])
    fid = 5 + (table.w - 2) ** 2 + (table.model == "small") + table.index / 97
    table = table.assign(fid=fid, accuracy=table.w.map({0: 0.1, 1: 0.8, 2: 0.9, 3: 0.95}))
    return table.assign(**columns)[[*columns, *table]]


@cache
def get_base_verdict():
    return compute_verdict(BASE_CSV)


@cache
def get_runs_verdict():
    return compute_verdict(build_runs_table())


@cache
def get_parsed_runs_table():
    return parse_table(build_runs_table())


def assert_equals_runs_table(table):
    """Assert that the parsed `table` equals the plain runs table, which is cheaper than comparing their verdicts."""
    pd.testing.assert_frame_equal(table, get_parsed_runs_table(), check_exact=True, check_like=True)


def test_values_are_parsed_and_indexed_by_line():
    table = parse_table(BASE_CSV)
    assert table.index.tolist() == [2, 3, 4, 5]
    assert table.loc[3, ["p", "w", "fid", "accuracy"]].tolist() == [0.1, 1.5, 4.25, 0.92]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + BASE_CSV,
        BASE_CSV.replace("\n", "\r\n"),
        BASE_CSV.replace(",", ";"),
        BASE_CSV.replace(",", ";").replace(".", ","),
        BASE_CSV.replace(",", "\t"),
        BASE_CSV.replace(",", ", "),
        BASE_CSV.replace("\n", ",,\n"),
        BASE_CSV.replace("\n", ",\n", 1),
        BASE_CSV.replace("\n", "\n\n,,,\n"),
        BASE_CSV.replace("0.2,1,", f"{BASE_HEADER}\n0.2,1,"),
        BASE_CSV.replace("0.1,", "1e-1,"),
        BASE_CSV.replace("4.25", "4.25 ± 0.03"),
        BASE_CSV.replace(",0.8\n", ",80%\n").replace("0.92", "92\u00a0%").replace("0.91", "91%"),
        BASE_CSV.replace(",0.8\n", ",80\n").replace("0.92", "92").replace("0.91", "91"),
        "FID, by guidance\n\n" + BASE_CSV,
        append_column("notes", "a", '"two,\nlines"', '5" disk', ""),
        append_column("precision", *["bf16"] * 4),
        f"```csv\n{BASE_CSV}```\n",
        BASE_MARKDOWN,
        f"# Results\n\nLower is better, as ever.\n\n{BASE_MARKDOWN}\nAll on one GPU.\n",
        BASE_MARKDOWN.replace("\n| ", "\n").replace(" |\n", "\n"),
    ],
)
def test_equivalent_file_formats_give_equal_verdicts(text):
    assert compute_verdict(text) == get_base_verdict()


@pytest.mark.parametrize(
    "header",
    [
        "P,W,FID, Accuracy ",
        "p_uncond,cfg,FID ↓,Acc. (%) ↑",
        "Label drop,CFG scale,FID-50K,Top-1",
        r"$p_\text{uncond}$,$\omega$,FID $\downarrow$,Acc@1",
        "class_dropout_prob,guidanceScale,fid50k_full,val_acc",
        "p,guidance,fid,accuracy",
        "params.p,params.guidance_scale,metrics.fid,metrics.eval/accuracy",
        "config.p,config/cfg_scale,eval/fid,summary.test/acc",
        "# p,w,fid,accuracy",
    ],
)
def test_header_aliases_are_recognized(header):
    pd.testing.assert_frame_equal(parse_table(BASE_CSV.replace(BASE_HEADER, header)), parse_table(BASE_CSV))


def test_data_formats_page_documents_every_alias():
    page = (Path(__file__).parents[2] / "docs/reference/data-formats.md").read_text("utf-8")
    for name, aliases in HEADER_ALIASES.items():
        row = next(line for line in page.splitlines() if line.startswith(f"| `{name}` |"))
        assert re.findall(r"`(\w+)`", row.split("|")[-2]) == aliases.split()


def test_mlflow_export_is_equivalent_to_plain_table():
    plain_table = build_runs_table().rename(columns={"model": "schedule"})
    export = plain_table.rename(columns=lambda name: f"{'metrics' if name in ('fid', 'accuracy') else 'params'}.{name}")
    export = export.assign(run_id=[f"{row:032x}" for row in plain_table.index], status="FINISHED", **{"params.lr": 0.1})
    assert compute_verdict(export.to_csv()) == compute_verdict(plain_table)
    assert read_results_table(write_table(export.to_csv()))[1] == ["unnamed_1", "run_id", "params.lr"]


def test_unknown_headers_can_be_mapped_explicitly():
    text = "A title\n" + BASE_CSV.replace(BASE_HEADER, "drop,scale,Distance,right")
    assert "drop, scale, Distance, right" in get_error_message(text)
    assert "columns.w=" in get_error_message(text)
    columns = {"p": "drop", "w": "scale", "fid": "distance", "accuracy": "right"}
    assert compute_verdict(text, columns=columns) == get_base_verdict()


@pytest.mark.parametrize(
    ("columns", "expected_pattern"),
    [
        ({"w": "scale"}, "columns.w: table.csv .*'scale'.*p, w, fid, accuracy"),
        ({"weight": "w"}, "columns.weight: .* w, p, steps"),
        ({"w": "p", "fid": "p"}, "columns.w .*columns.fid .*'p'"),
        ({"fid": "none"}, "columns.fid=HEADER"),
    ],
)
def test_invalid_column_override_is_rejected(columns, expected_pattern):
    assert re.search(expected_pattern, get_error_message(BASE_CSV, columns=columns))


def test_two_fid_candidates_require_explicit_choice():
    text = append_column('"FID [DINO, v2]"', 90, 40, 95, 50).replace(",fid,", ",FID ↓,")
    suggestions = parse_suggestions(get_error_message(text))
    assert [parse_table(text, **suggestion).fid[2] for suggestion in suggestions] == [9.5, 90]


def test_standard_name_takes_precedence_over_alias():
    table, ignored, _ = read_results_table(write_table(append_column("eval/fid", 1, 2, 3, 4)))
    assert (table.fid[2], ignored) == (9.5, ["eval/fid"])


@pytest.mark.parametrize("header", ["p,w,fid,accuracy", "p,cfg,fid,accuracy"])
def test_guidance_column_equal_to_w_is_not_variant_column(header):
    assert compute_verdict(append_column("guidance", 1, 1.5, 1, 1.5).replace(BASE_HEADER, header)) == get_base_verdict()


def test_guidance_column_with_text_holds_method_names():
    table = parse_table(BASE_CSV.replace("p,w", "guidance,cfg").replace("0.1,", "cfg,").replace("0.2,", "apg,"))
    assert (table.guidance.tolist(), table.w.tolist()) == (["cfg", "cfg", "apg", "apg"], [1, 1.5, 1, 1.5])


PAPER_CSV = "w,FID,IS,P,R\n1,8.5,110,0.65,0.66\n1.5,2.5,260,0.81,0.58\n2,4.5,320,0.87,0.49\n"


def test_uppercase_p_and_r_are_precision_and_recall():
    table = parse_table(PAPER_CSV)
    assert (get_variant_columns(table), table.precision[3], table.recall[3]) == ([], 0.81, 0.58)
    table_with_p = parse_table(PAPER_CSV.replace("\n", ",0.1\n").replace("R,0.1", "R,p"))
    assert (table_with_p.p[3], table_with_p.precision[3]) == (0.1, 0.81)


@pytest.mark.parametrize(
    "text", [PAPER_CSV.lower(), PAPER_CSV.replace(",R\n", ",Recall\n"), append_column("r", 0.6, 0.5, 0.7, 0.4)]
)
def test_ambiguous_p_column_requires_explicit_choice(text):
    assert parse_suggestions(get_error_message(text))[1] == {"columns": {"p": "none"}}
    assert get_variant_columns(parse_table(text, **parse_suggestions(get_error_message(text))[0])) == ["p"]


def test_ambiguous_steps_column_requires_explicit_choice():
    def build_steps_csv(low, high):
        return BASE_CSV.replace("p,", "steps,").replace("0.1,", f"{low},").replace("0.2,", f"{high},")

    assert parse_table(build_steps_csv(50, 1000)).steps.tolist() == [50, 50, 1000, 1000]
    text = build_steps_csv(50000, '"100,000"')
    as_solver_steps, as_custom_column = parse_suggestions(get_error_message(text))
    assert parse_table(text, **as_solver_steps).steps.tolist() == [50_000, 50_000, 100_000, 100_000]
    as_variant = parse_suggestions(get_error_message(text, **as_custom_column))[0]
    assert get_variant_columns(parse_table(text, **as_custom_column, **as_variant)) == ["column.steps"]


@pytest.mark.parametrize("header", ["random_seed", "params.seed", "Repeat"])
def test_seed_aliases_are_recognized(header):
    assert_equals_runs_table(parse_table(build_runs_table().rename(columns={"seed": header})))


@pytest.mark.parametrize("header", ["run", "step", "Trial #", "size: [M]", "no", "2024", "it's"])
def test_custom_column_distinguishing_rows_requires_explicit_choice(header):
    table = build_runs_table(minutes=lambda table: table.index + 9).rename(columns={"seed": header})
    as_variant, as_seed = parse_suggestions(get_error_message(table))
    assert_equals_runs_table(parse_table(table, **as_seed))
    assert len(get_variant_columns(parse_table(table, **as_variant))) == 2


@pytest.mark.parametrize("header", ["model", "Method"])
def test_model_and_method_are_inferred_as_variant_columns(header):
    assert (
        compute_verdict(build_runs_table().rename(columns={"model": header}))["best"][f"column.{header.lower()}"]
        == "big"
    )


def test_model_name_containing_seed_is_not_inferred_as_variant():
    table = build_runs_table().assign(model=lambda table: table.model + table.seed.astype(str))
    assert parse_suggestions(get_error_message(table)) == [{"settings": ["model"]}]


def test_several_columns_can_identify_variant():
    table = pd.concat(
        [build_runs_table(**{"opt.lr": lr}).assign(fid=lambda table, lr=lr: table.fid / lr) for lr in (1, 2)]
    )
    (suggestion,) = parse_suggestions(get_error_message(table))
    best = compute_verdict(table, **suggestion)["best"]
    assert (best["opt.lr"], best["column.model"], best["w"]) == ("2", "big", 2)


@pytest.mark.parametrize(
    "annotation",
    [
        {"Time (min.)": lambda table: table.index + 12},
        {"train.loss": lambda table: table.index // 4 / 100},
        {"run": lambda table: table.model + table.seed.astype(str)},
        {"nfe": lambda table: 20 + 20 * (table.w > 1)},
        {"weights": lambda table: 1000 + 9000 * (table.model == "big")},
        {"notes": lambda table: ["rerun"] + [""] * (len(table) - 1)},
        {"data": "mnist"},
        {"gpu": lambda table: table.seed == 2},
        {"gpu": lambda table: (table.seed == 0) ^ (table.model == "big")},
        {"minutes": lambda table: 4 + table.index**2 % 7 % 2},
    ],
)
def test_annotation_columns_are_ignored(annotation):
    table, ignored_names, _ = read_results_table(write_table(build_runs_table(**annotation)))
    assert_equals_runs_table(table)
    assert len(ignored_names) == 1


@pytest.mark.parametrize("header", ["model", "size"])
@pytest.mark.parametrize(
    "table",
    [
        build_runs_table().assign(w=lambda table: table.w + (table.model == "big") / 2),
        build_runs_table().assign(seed=lambda table: table.seed + 3 * (table.model == "big")),
        build_runs_table().assign(seed=lambda table: table.seed + 3 * (table.model == "big")).drop(index=5),
    ],
)
def test_variants_without_duplicate_rows_require_explicit_choice(table, header):
    table = table.rename(columns={"model": header})
    suggestions = parse_suggestions(get_error_message(table))
    assert [get_variant_columns(parse_table(table, **suggestion)) for suggestion in suggestions] == [
        [f"column.{header}"],
        [],
    ]


@pytest.mark.parametrize(
    ("header", "finished_status", "failed_status"),
    [
        ("status", "ok", "failed"),
        ("status", "FINISHED", "KILLED"),
        ("State", "finished", "crashed"),
        ("State", "finished", "running"),
        ("status", "", "Error: out of memory"),
        ("success", True, False),
        ("failed", False, True),
    ],
)
def test_failed_rows_are_dropped_and_logged(header, finished_status, failed_status, caplog):
    table = build_runs_table().assign(**{header: finished_status})
    failed_rows = table.loc[[2, 2, 5]].assign(fid=[0.5, "OOM", 0.1], w=[2, 2, None], **{header: failed_status})
    parsed_table = parse_table(pd.concat([table, failed_rows]))
    assert_equals_runs_table(parsed_table.drop(columns=["status", "failed"], errors="ignore"))
    assert "line(s) 26, 27, 28." in caplog.text


def test_finished_run_without_scores_is_dropped(caplog):
    assert compute_verdict(append_column("status", *["FINISHED"] * 4) + ",,,,FINISHED\n") == get_base_verdict()
    assert "line(s) 6." in caplog.text


def test_failed_seed_does_not_affect_other_seeds():
    table = build_runs_table(status=lambda table: table.index.map(lambda row: "failed" if row >= 20 else "ok"))
    assert compute_verdict(table) == compute_verdict(build_runs_table()[:20])


def test_unknown_status_is_rejected_unless_column_is_ignored():
    text = append_column("status", "ok", "draft", "ok", "ok")
    assert "line 3: status is 'draft'" in get_error_message(text)
    assert compute_verdict(text, **parse_suggestions(get_error_message(text))[0]) == get_base_verdict()


def test_study_results_csv_preserves_axes_and_failed_cells(caplog):
    axes = {"train.steps": lambda table: 2000 + 2000 * (table.model == "big"), "guidance.scale": 2, "guidance": "3"}
    table = (
        build_runs_table(**axes)
        .drop(columns="model")
        .assign(scoring="s1", status=["failed"] + ["ok"] * 23, checkpoint="a")
    )
    table, ignored, _ = read_results_table(write_table(table))
    assert (get_variant_columns(table), ignored, caplog.text) == (list(axes), [], "")
    assert (table.fid.isna().tolist(), set(table.checkpoint)) == ([True] + [False] * 23, {"a"})


@pytest.mark.parametrize(
    ("weights", "raw_values", "expected"),
    [
        ([0, 1, 2], [0.1, 61, 83], [0.001, 0.61, 0.83]),
        ([1, 2, 3], [0.1, 61, 83], [0.001, 0.61, 0.83]),
        ([0, 0.5, 2], [0.1, 0.9, 83], [0.001, 0.009, 0.83]),
        ([1, 2, 3], [61, 83, "0.5%"], [0.61, 0.83, 0.005]),
        ([1, 2, 3], ["0.1%", 0.61, 1], [0.001, 0.61, 1]),
    ],
)
def test_percentages_may_start_at_chance(weights, raw_values, expected):
    assert parse_table(pd.DataFrame({"w": weights, "fid": 5, "accuracy": raw_values})).accuracy.tolist() == expected


@pytest.mark.parametrize(
    ("text", "expected_pattern"),
    [
        (append_column("notes", "a", '"again', "c", "d"), "line 3: .*quote"),
        (append_column("notes", "a", '"again', "c", '"d"'), "line 3: .*quote"),
        (append_column("notes", "a", '"', '"', "d"), "line 3: .*quote"),
        (append_column("notes", '"a\nb"', "c", "d", "e").replace("5.5", "x"), "line 6: fid is 'x'"),
        (BASE_CSV.replace("1.5,4.25", "4.25"), "line 3: 3 .* 4 columns"),
        (BASE_CSV.replace("1.5,4.25", "4.25").replace("\n", ",\n"), "line 3: 4 .* 5 columns"),
        (BASE_CSV.replace("4.25", "4,25"), "line 3: 5 .* 4 columns"),
        (BASE_CSV.replace("4.25", "4,25").replace("\n", ",\n"), "line 3: 6 .* 5 columns"),
        (BASE_MARKDOWN.replace("| 9.75 ", ""), "line 5: 3 .* 4 columns"),
        (BASE_MARKDOWN.replace("9.75", "9 | 75"), "line 5: 5 .* 4 columns"),
        (BASE_CSV.replace("4.25", "four"), "line 3: fid is 'four'"),
        (BASE_CSV.replace("4.25", '"4,250"'), "line 3: fid is '4,250'.*comma"),
        (BASE_CSV.replace("0.92", "92"), "line 3: accuracy .*percentage"),
        (BASE_CSV.replace("0.8\n0.1", "80\n0.1").replace("0.92", "92"), "line 5: accuracy .*percentage"),
        (BASE_CSV.replace("0.92", "120%"), "line 3: accuracy is '120%'"),
        (BASE_CSV + "0.1,1,9,0.8\n", "lines 2 and 6"),
        (BASE_CSV.replace("fid", "loss"), "p, w, loss, accuracy.*columns.fid=HEADER"),
        (BASE_CSV.replace("accuracy", "fid"), "column named fid"),
        ("w,fid,accuracy,count\n1,2,0.5,100\n2,1,0.6,5000\n", "line 3: .*count"),
        ("w,fid,accuracy\n", "no rows"),
        ("", "no rows"),
        ("w,fid,accuracy,status\n1,2,0.5,failed\n", "finished row.*fid"),
        ("seed,w,fid,accuracy\n0,1,5,0.9\n1,1,6,0.9\nstd,1,0.7,0\n", "line 4: seed"),
        ("w,fid,accuracy,min_accuracy\n1,5,0.9,0.8\n2,4,,0.8\n", "line 3: accuracy .*missing"),
        (BASE_CSV.replace("0.2,1.5", "NaN,1.5"), "line 5: p is missing"),
        (BASE_CSV.replace("0.2,1.5", ",1.5"), "line 5: p is missing"),
        ("model,w,fid,is\na,1,5,9\n,2,4,9\n,3,5,9\nb,1,6,9\n,2,5,9\n,3,6,9\n", "line 3: model is missing"),
        ("schedule,w,fid,accuracy\nlinear,1,2,0.5\nLinear,2,1,0.6\n", "line 3: 'Linear' and 'linear'"),
    ],
)
def test_error_identifies_invalid_or_ambiguous_value(text, expected_pattern):
    with pytest.raises(InputError, match=expected_pattern):
        compute_verdict(text)


@pytest.mark.parametrize(
    ("column", "baseline", "best", "competitor"),
    [("p", 0, 0.1, 0.2), ("guidance", "cfg", "cfg++", "apg"), ("schedule", "shifted-2", "shifted-3", "linear")],
)
def test_single_weight_baseline_is_not_flagged(column, baseline, best, competitor):
    rows = [(baseline, 1, 9), (best, 2, 4), (best, 3, 5), (competitor, 1, 9), (competitor, 2, 6), (competitor, 3, 7)]
    table = pd.DataFrame(rows, columns=[column, "w", "fid"]).assign(accuracy=0.9)
    assert compute_verdict(table)["best"][column] == best


def build_single_score_table(header, sign=1):
    """Return a table of two checkpoints. If `sign` is 1, the later one has the minimum at w = 1.5."""
    table = pd.DataFrame(product([10_000, 20_000], [1, 1.5, 2, 3]), columns=["step", "cfg_scale"])
    values = 0.3 - table.step / 200_000 + 0.04 * (table.cfg_scale - 1.5) ** 2
    return table.assign(n_samples=5000, **{header: (0.5 + sign * values).round(4)})


@pytest.mark.parametrize(
    ("header", "direction"),
    [
        *((header, "minimise") for header in ("fid", "KID", "FD-DINOv2", "LPIPS ↓")),
        *((header, "maximise") for header in ("Top-1", "CLIP score", "IS", "reward ↑")),
    ],
)
def test_single_score_table_is_ranked_without_arguments(header, direction):
    verdict = compute_verdict(build_single_score_table(header, 1 if direction == "minimise" else -1))
    assert (verdict["best"]["column.step"], verdict["best"]["w"]) == ("20000", 1.5)
    assert (verdict["objective"]["direction"], verdict["constraint"]) == (direction, None)


@pytest.mark.parametrize("header", ["ImageReward", "HPSv2", "PickScore"])
def test_single_preference_score_is_maximized(header):
    _, _, objective = read_results_table(write_table(f"w,{header}\n1,0.2\n2,0.3\n"))
    assert (objective.score_name, objective.maximises) == (header.lower(), True)


def test_report_command_accepts_single_score_table(cli):
    assert "w=1.5" in cli("report", write_table(build_single_score_table("fid")))
    assert Path("report.html").is_file()
    output = cli("report", "table.csv", "score.min_accuracy=0.9", status=2)
    assert re.search(r"score\.\w+: .*accuracy.*step, cfg_scale", output)


@pytest.mark.parametrize("headers", [["reward"], ["IS", "acc"], ["IS", "reward"]])
def test_ambiguous_objective_is_rejected(headers):
    table = build_single_score_table(headers[0])
    assert "score.maximise=HEADER" in get_error_message(table.assign(**dict.fromkeys(headers, table[headers[0]])))


@pytest.mark.parametrize(
    ("name", "headers"),
    [
        ("accuracy", ["CAS", "Classification Accuracy (%)", "cls_acc", "Acc. Top-1", "val_top1", "Accuracy@1"]),
        ("alignment", ["CLIP", "CLIP ↑", "clip", "CLIPScore", "CLIP-S", "clip_sim", "eval_clip_score"]),
    ],
)
def test_common_score_headers_are_recognized(name, headers):
    for header in headers:
        assert parse_table(BASE_CSV.replace("accuracy", header))[name].tolist() == [0.8, 0.92, 0.8, 0.91]


def test_clipping_threshold_is_not_read_as_clip_score():
    assert read_results_table(write_table(append_column("clip", 1, 1, 1, 1)))[1] == ["clip"]


@pytest.mark.parametrize(
    "row",
    ["Total,,,99,9", "TOTAL:,24,36,99,9", ",,Total,99,9", "Average,1,1.5,0.1,0.9", "Mean (all),,,1,1", ",Total,36,9,9"],
)
def test_summary_row_is_dropped_and_logged(row, caplog):
    assert_equals_runs_table(parse_table(build_runs_table().to_csv(index=False) + row + "\n"))
    assert "line(s) 26." in caplog.text


@pytest.mark.parametrize("formatted", ["**20000**", "<b>20000</b>&nbsp;", "\x1b[32m20000\x1b[0m", "20000.0"])
def test_inconsistently_formatted_variant_value_is_rejected(formatted):
    table = build_single_score_table("fid").astype({"step": str})
    table.loc[5, "step"] = formatted
    assert "line 7: " in get_error_message(table)


def test_variant_named_like_statistic_is_ranked():
    assert (
        compute_verdict(build_runs_table().replace({"big": "mean", "small": "max"}))["best"]["column.model"] == "mean"
    )


def test_non_utf8_file_is_rejected():
    with pytest.raises(InputError, match="UTF-8"):
        read_results_table(write_table(BASE_CSV, "utf-16"))


@pytest.mark.parametrize("name", ["results.xlsx", "RESULTS.XLS", "results.ods"])
def test_error_for_workbook_suggests_csv(name):
    Path(name).write_bytes(b"PK\x03\x04\x14\x00\xff")
    with pytest.raises(InputError, match=f"{name}.*CSV"):
        read_results_table(Path(name))
