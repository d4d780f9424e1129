"""`vqa compare`, against figures computed from the results files."""

import csv
import io
import json
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from scipy import stats

import vqa
from vqa.inference.comparison import Row
from vqa.inference.tables import table as laid_out

ROW = Row(["a"], "vit", 50.0, (40.0, 60.0), None, {"x": 1.0}, {}, 1200, 3400, None)
NAMES = st.text("ab \\`*_[]()<>|~&$%#{}^=+-@!\"',.:/\n\t\x1b色", min_size=1).map("x{}x".format)


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


@pytest.fixture(scope="module")
def rows(table):
    with table.open() as file:
        return [
            {
                **row,
                "image": str(table.parent / row["image"]),
                "question_id": n,
                "answer_type": row["question"].split()[-1],
            }
            for n, row in enumerate(csv.DictReader(file))
        ]


@pytest.fixture(scope="module")
def fit(text_model):
    def train(data, out, seed=0):
        sizes = {"blocks": 6, "attention_blocks": 2, "cell_blocks": 2, "hidden_dim": 16}
        steps = {"reg": 0, "epochs": 6, "batch_size": 16, "lr": 0.02, "seed": seed}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("vqa.pages.report.write_report", lambda *_, **__: None)
            return vqa.train(
                data, out, text_encoder=text_model, hints=False, **sizes, **steps
            ).folder

    return train


@pytest.fixture(scope="module")
def sets(tmp_path_factory, rows, vision_model):
    """The second has the photos under other names, and the questions in another order."""
    folder = tmp_path_factory.mktemp("compared")
    renamed = [
        {
            **row,
            "image": shutil.copy(row["image"], folder / f"{1000 - row['question_id'] // 2}.png"),
        }
        for row in reversed(rows)
    ]
    return [
        vqa.prepare(
            write_table(folder / f"{grid}.csv", given),
            folder / str(grid),
            regions=vision_model,
            grid=grid,
        ).folder
        for grid, given in ((4, rows), (1, renamed))
    ]


@pytest.fixture(scope="module")
def runs(sets, fit):
    return [fit(data, f"{data}-seed{seed}", seed) for data in sets for seed in range(3)]


@pytest.fixture(scope="module")
def by_hand(runs, rows):
    """Each run's score on each test question. Those on one photo are neighbours."""
    tested, scores = [row for row in rows if row["split"] == "test"], []
    for run in runs:
        vqa.predict(run, out=run / "results.json")
        results = json.loads((run / "results.json").read_text())
        said = {result["question_id"]: result["answer"] for result in results}
        scores.append([100.0 * (said[row["question_id"]] == row["answer"]) for row in tested])
    return np.array(scores)


def bootstrap(scores):
    photos = scores.reshape(-1, 2).mean(1)
    if not photos.std():
        return pytest.approx([photos[0]] * 2, abs=0.01)
    found = stats.bootstrap([photos], np.mean, method="percentile", rng=0).confidence_interval
    return pytest.approx(found, abs=3.4)  # One question of 30.


def test_three_seeds_of_two_extractors_equal_figures_from_the_results_files(cli, runs, by_hand):
    found = json.loads(cli("compare", *runs, "--json")[1])
    assert len({tuple(scores) for scores in by_hand}) > 3
    assert (found["questions"], found["images"], found["seen_images"]) == (30, 15, 0)
    groups = [[n] for n in range(6)] + [[0, 1, 2], [3, 4, 5]]
    for row, group in zip(found["rows"] + found["means"], groups, strict=True):
        scores, base = by_hand[group].mean(0), by_hand[: len(group)].mean(0)
        summaries = [json.loads((runs[n] / "summary.json").read_text()) for n in group]
        assert row["runs"] == [str(runs[n]) for n in group]
        assert row["accuracy"] == pytest.approx(scores.mean(), abs=0.011)
        assert row["interval"] == bootstrap(scores)
        types = {"square": scores[::2].mean(), "background": scores[1::2].mean()}
        assert row["by_answer_type"] == pytest.approx(types, abs=0.011)
        for name in "fusion_params", "total_params", "train_seconds":
            expected = statistics.mean(summary[name] for summary in summaries)
            assert row[name] == pytest.approx(expected, abs=0.006)
        if len(group) > 1:
            spread = statistics.stdev(by_hand[group].mean(1))
            assert row["deviation"] == pytest.approx(spread, abs=0.011)
        if 0 in group:
            assert row["difference"] is None
        else:
            assert row["difference"] == pytest.approx((scores - base).mean(), abs=0.006)
            assert row["difference_interval"] == bootstrap(scores - base)


def test_evaluate_takes_a_run_on_another_extractor(cli, runs, by_hand):
    against = json.loads(cli("evaluate", runs[0], "--against", runs[4], "--json")[1])["against"]
    assert against["overall"] == pytest.approx(by_hand[4].mean(), abs=0.006)
    assert against["interval"] == bootstrap(by_hand[0] - by_hand[4])


def test_a_question_that_any_run_was_trained_on_is_left_out_for_all(
    runs, sets, rows, fit, vision_model, by_hand, tmp_path
):
    leaky = [{**row, "split": "train"} if n < 2 else row for n, row in enumerate(rows)]
    table = write_table(tmp_path / "leaky.csv", leaky)
    run = fit(vqa.prepare(table, tmp_path / "set", regions=vision_model, grid=1), tmp_path / "run")
    own, given = vqa.compare([runs[0], run]), vqa.compare([runs[0], run], data=sets[1])
    assert (own.facts["questions"], own.facts["trained_questions"]) == (28, 0)
    assert (given.facts["questions"], given.facts["trained_questions"]) == (28, 2)
    assert given.rows == own.rows and not own.means
    assert own.rows[0].accuracy == pytest.approx(by_hand[0, 2:].mean(), abs=0.006)


def test_imported_features_are_paired_by_name_if_the_table_is_the_same(
    runs, rows, fit, by_hand, tmp_path
):
    (tmp_path / "features").mkdir()
    for n, row in enumerate(rows[::2]):
        features = np.random.default_rng(n).normal(size=(2, 5))
        np.save(tmp_path / "features" / f"{Path(row['image']).stem}.npy", features)
    table = write_table(tmp_path / "same.csv", rows[::-1])
    data = vqa.prepare(table, tmp_path / "set", features=tmp_path / "features")
    run = fit(data, tmp_path / "run")
    found = vqa.compare([runs[0], run]).rows[1]
    assert found.difference == pytest.approx(
        vqa.evaluate(run).overall - by_hand[0].mean(), abs=0.011
    )
    with pytest.raises(vqa.UserError, match="share no question"):
        vqa.compare([runs[3], run])


def test_a_set_that_no_run_takes_is_refused(cli, runs, sets):
    status, _, error = cli("compare", runs[0], "--data", sets[1])
    assert status == 1 and f"No run takes --data {sets[1]}" in error


@pytest.mark.parametrize("format", ["text", "markdown", "csv", "latex"])
def test_each_format_has_the_figures(cli, runs, by_hand, format):
    status, out, _ = cli("compare", runs[0], runs[3], "--format", format)
    [line] = [line for line in out.splitlines() if runs[3].name in line]
    assert status == 0 and "background" in out and "grid 1" in line
    assert str(round(by_hand[3].mean(), 2)) in line


@given(NAMES, NAMES)
def test_names_stay_text_in_markdown(run, kind):
    row = replace(ROW, runs=[run], by_answer_type={kind: 1.0})
    tokens = MarkdownIt("js-default", {"html": True}).parse(laid_out([row], "markdown", None))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for cell in cells for part in cell} == {"text"}
    shown = ["".join(part.content for part in cell).split() for cell in cells]
    assert len(shown) == 14
    assert shown[6:8] == [name.replace("\x1b", " ").split() for name in (kind, run)]


@pytest.mark.parametrize("name", ["=1+1", "+x", "-x", "@x", "\t=x", ' =HYPERLINK("a","b")'])
def test_names_are_no_formulas_in_csv(name):
    row = replace(ROW, runs=[name], by_answer_type={name: 1.0}, difference=-2.5)
    [found] = csv.DictReader(io.StringIO(laid_out([row], "csv", None)))
    assert found["run"] == "'" + name.replace("\t", " ") and found["difference"] == "-2.5"
    assert all(title[0].isalpha() for title in found)


def test_names_stay_text_in_latex():
    row = replace(ROW, runs=["[a]_b--c&50%\\input{x}#$~^\n"], difference=-2.5)
    line = laid_out([row], "latex", "none").splitlines()[4]
    assert [cell.strip() for cell in line.split(" & ")] == [
        r"{[}a{]}\_b-{}-c\&50\%\textbackslash{}input\{x\}\#\$\textasciitilde{}\textasciicircum{}",
        *("vit", "50.00", "40.00 to 60.00", "$-$2.50", "1,200", r"3,400 \\"),
    ]
