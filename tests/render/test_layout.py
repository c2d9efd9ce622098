"""Sentences and tables at any width."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tfleak.render.layout import table_rows, wrap
from tfleak.render.tables import Table

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
words = st.text("ab`/(=.数7", min_size=1, max_size=8) | st.sampled_from(
    ["MiB", "from_tensor_slices"]
)
sentences = st.lists(words, min_size=1, max_size=30).map(" ".join)


def plain(rows):
    return [row.plain for row in rows]


@seeded
@given(sentences, st.integers(24, 120), st.integers(0, 4), st.integers(0, 2))
def test_words_that_fit_a_row_stay_whole_and_in_order(text, width, indent, hanging):
    rows = wrap(text, width, indent, hanging)
    assert max(row.cell_len for row in rows) <= width
    assert " ".join(plain(rows)).split() == text.split()


@seeded
@given(sentences, st.integers(2, 23))
def test_a_row_narrower_than_a_word_loses_no_letter(text, width):
    rows = wrap(text, width)
    assert max(row.cell_len for row in rows) <= width
    assert "".join("".join(plain(rows)).split()) == "".join(text.split())


@seeded
@given(st.lists(st.tuples(words, sentences, words), min_size=1, max_size=4), st.integers(24, 120))
def test_a_table_loses_no_word_at_any_width(cells, width):
    rows = table_rows(Table(("stage", "can reach", "line"), cells), width)
    assert max(row.cell_len for row in rows) <= width
    shown = " ".join(plain(rows)).replace(";", " ").split()
    assert {word for row in cells for cell in row for word in cell.split()} <= set(shown)


def test_a_size_stays_with_its_unit_and_a_long_path_breaks_at_a_slash():
    assert plain(wrap("It holds 133 MiB.", 14)) == ["It holds", "133 MiB."]
    assert plain(wrap("models/vision/train.py:14", 16)) == ["models/vision/", "train.py:14"]
