import shutil

import pytest

from gluon_noisy.agents import train
from gluon_noisy.agents.run.folder import RunFolder
from gluon_noisy.agents.run.plots import Group, comparison_figure

from helpers import FORMAT_1, FORMAT_2, QUICK


def test_sigma_bar_starts_at_step_0_and_no_legend_covers_a_curve(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(RunFolder, "save_figure", lambda self, figure: figures.append(figure))
    train("toy/Timed-v0", out=tmp_path, agent="dueling", **QUICK)
    (figure,) = figures
    starts = [x for line in figure.axes[1].lines for x in line.get_xydata()[0]]
    assert starts == pytest.approx([0, 0.5, 0, 0.5 / 4, 0, 0.5 / 4] * 2)
    figure.draw_without_rendering()
    for axes in figure.axes:
        assert not any(axes.get_legend().get_window_extent().overlaps(x.bbox) for x in figure.axes)


def test_a_method_keeps_its_colour_whatever_it_is_plotted_with():
    rows = RunFolder(FORMAT_1).read_history().rows

    def colours(*methods):
        figure = comparison_figure({Group("Env-v0", x, f"dqn, {x}"): [rows] for x in methods})
        return [line.get_color() for line in figure.axes[0].lines]

    assert colours("classic", "paper", "noisy") == ["C1", "C2", "C0"]
    assert colours("paper", "classic") == ["C2", "C1"]


@pytest.mark.parametrize("fixture", [FORMAT_1, FORMAT_2], ids=lambda path: path.name)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n1500", "\n1.500"),
        lambda text: text.upper().replace("\n", ",notes\n"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("\n", ",,\n") + ",,,\n\n",
    ],
)
def test_a_spreadsheet_may_save_progress_csv_again(fixture, resave, tmp_path):
    def returns(folder):
        return [(x["step"], x["evaluation_return"]) for x in RunFolder(folder).read_history().rows]

    file = shutil.copytree(fixture, tmp_path / "run") / "progress.csv"
    file.write_text(resave(file.read_text()), "utf-8")
    assert returns(file.parent) == returns(fixture)


def test_the_rows_come_from_the_state_where_there_is_one(tmp_path):
    folder = shutil.copytree(FORMAT_2, tmp_path / "run")
    (folder / "progress.csv").write_text("My notes\n")
    assert RunFolder(folder).read_history().rows[1]["evaluation_return"] == 464.2
