"""Reading tables of scores, and recognising their rows."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from demur.core.errors import DataError
from demur_training.data import DataRequest
from demur_training.tasks.reading import read_scores

NOTHING = np.empty(0, np.uint64)
EXPECTED = [[0.7, 0.2, 0.1], [0.25, 0.75, 0.0], [0.1, 0.3, 0.6]]


@pytest.fixture
def read(tmp_path):
    def read(text, name="scores.csv", flags=None, **options):
        (tmp_path / name).write_text(text.replace("/", "\n") + "\n")
        return read_scores(DataRequest((str(tmp_path / name),), **flags or {}), **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "label,a,b,c/a,.7,.2,.1/b,.25,.75,0/c,.1,.3,.6",
        "Our labels//a;b;c;Label/0,7;0,2;0,1;A/0,25;0,75;0;b//1E-1;0,3;0,6;c",
        "label,a,b,c/a,70,20,10/b,25,75,0/c,10,30,60",
        "label,a,b,c/a,70%,20%,10 %/b,25%,75%,0%/c,10%,30%,60%",
        ",y_true,age,a,b,c,prediction/0,a,61,.7,.2,.1,a/1,b,7,.25,.75,0,b/2,c,1,.1,.3,.6,c",
        "label,probability,p_a,p_b,p_c/a,.7,.7,.2,.1/b,.75,.25,.75,0/c,.6,.1,.3,.6",
        "label,P(a),P(b),P(c),logit_a/a,.7,.2,.1,3/b,.25,.75,0,1/c,.1,.3,.6,2",
    ],
)
def test_the_usual_spellings_give_the_same_table(read, text):
    table = read(text)
    assert (table.classes, table.labels.tolist()) == (("a", "b", "c"), [0, 1, 2])
    assert np.allclose(table.probabilities[:, 0], EXPECTED)


def test_a_class_with_no_row_or_with_the_name_of_a_role_is_still_a_class(read):
    table = read("label,file,lot,other/file,.7,.2,.1/lot,.25,.75,0")
    assert (table.classes, table.ids, table.groups) == (
        ("file", "lot", "other"),
        [""] * 2,
        [""] * 2,
    )


def test_known_classes_order_the_columns_and_name_numbered_ones(read):
    reordered = read("label,c,a,b/a,.1,.7,.2/c,.6,.1,.3", classes=("a", "b", "c"))
    numbered = read("label,p0,p1,p2/0,.7,.2,.1/2,.1,.3,.6", classes=("a", "b", "c"))
    for table in (reordered, numbered):
        assert table.labels.tolist() == [0, 2]
        assert np.allclose(table.probabilities[:, 0], EXPECTED[::2])


def test_one_column_serves_for_two_classes(read):
    for text, classes, of_second in [
        ("label,p_ill/well,.2/ill,.9", None, ("ill", [0.2, 0.9])),
        ("label,score/1,.9/0,.2", None, ("1", [0.9, 0.2])),
        ("label,logit/no,-2/yes,.5", None, ("yes", expit([-2, 0.5]))),
        ("label,probability/b,.2/a,.9", ("b", "a"), ("a", [0.2, 0.9])),
        ("label,p_a/b,.2/a,.9", ("a", "b"), ("b", [0.8, 0.1])),
    ]:
        table = read(text, classes=classes)
        assert table.classes[1] == of_second[0]
        assert np.allclose(table.probabilities[:, 0, 1], of_second[1])


def test_logits_are_taken_only_when_evident_or_named(read):
    assert np.allclose(
        read("label,a,b/a,3,-1/b,-inf,2").probabilities[:, 0], [softmax([3, -1]), [0, 1]]
    )
    positive = "label,a,b/a,3,1/b,.5,2"
    with pytest.raises(DataError, match=r"line 2.*--values"):
        read(positive)
    assert np.allclose(read(positive, kind="logits").probabilities[0], softmax([3, 1]))


def test_a_sum_may_be_off_by_as_much_as_the_digits_explain(read):
    assert len(read("label,a,b,c/a,.33,.33,.33/b,.17,.67,.17").labels) == 2
    with pytest.raises(DataError, match=r"line 4: .* sum to 0.99,"):
        read("label,a,b,c/a,.9001,.0999,0/b,.0001,.9999,0/c,.33,.33,.33/c,.1111,.1111,.7778")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label,a,b/a,.9,.1/b,.2,.8/b,-.1,1.1", r"line 4: .*'a' has -0.1"),
        ("label,a,b/a,.95,.05/b,.25,.75/b,.45,.45", r"line 4: .*sum to 0.9,"),
        ("label,a,b/a,.9,.1/b,.2,.8/b,20,80", r"line 4: .*'a' has 20"),
        ("label,a,b/a,.9,.8/b,.2,.1", r"line 2: .*sum to 1.7.*--values"),
        ("label,a,b/a,1.1,-.1/b,-.2,1.2", r"line 2: .*--values"),
        ("label,p_a/a,90/b,20", r"line 2: .*--values"),
        ("label,a,b/a,.9,.1/b,,.8", "line 3: 'a' is empty"),
        ("label,a,b/a,.9,.1/b,.2,nan", "line 3: 'b' holds 'nan'"),
        ("label,a,b/a,inf,-1/b,-2,2", "line 2: .*infinite"),
        ("label,a,b/a,.9,.1/b,0,2,0,8", "line 3: 5 cells"),
        ("label,a,b/a,.9,.1/b,.2,.8/c,.5,.5", "line 4: the label 'c'"),
        ("label,a,b/a,.9,.1/b,.2,.8/,.5,.5", "line 4: the label is empty"),
        ("label,a,b/0,.9,.1/1,.2,.8", "line 2: .*--classes"),
        ("label,a,b,age/a,2,-1,61/b,-2,1,7", "'age'.*--classes"),
        ("label,a,a,b/a,.8,.1,.1/b,.1,.1,.8", "Two columns"),
        ("label,score/cat,.9/dog,.2", "unclear which class"),
        ("label,probability/0,.9/1,.8", "unclear which class"),
        ("label,split,a,b/a,test,.9,.1/b,later,.2,.8", "line 3: the split 'later'"),
        ("model,label,a,b/x,a,.9,.1/y,b,.2,.8", "several models"),
        ("id,draw,label,a,b/x,1,a,1,0/x,1,a,1,0", "line 3: .*twice"),
        ("id,draw,label,a,b/x,1,a,1,0/x,2,a,1,0/y,1,b,0,1", "line 4: 'y' has 1 draws"),
        ("path,label/a.png,cat/b.png,dog", "No column is named for a class"),
        ("a,b/.9,.1", "--label-column"),
        ("label,a,b", "No row"),
    ],
)
def test_a_faulty_table_gets_one_line_that_names_the_cause(read, text, message):
    with pytest.raises(DataError, match=f"^scores.csv.*{message}") as raised:
        read(text)
    assert "\n" not in str(raised.value)


def test_a_later_table_must_have_the_classes_of_the_model(read):
    with pytest.raises(DataError, match="no column for the class 'c'"):
        read("label,a,b/a,.9,.1", classes=("a", "b", "c"))
    with pytest.raises(DataError, match="'c', a class that the model lacks"):
        read("label,a,b,c/a,.5,.2,.3", classes=("a", "b"))


def rows_of(seed, decimals, ids, count=600):
    generator = np.random.default_rng(seed)
    shares = expit(generator.normal(0, 6, count)).round(decimals)
    return [
        f"{f'row-{number}' if ids else ''},{int(generator.random() < share)},{share}"
        for number, share in enumerate(shares)
    ]


@pytest.mark.parametrize(("decimals", "ids"), [(2, False), (2, True), (15, False), (15, True)])
def test_used_rows_are_recognised_and_equal_new_ones_are_not(read, decimals, ids):
    def fingerprints(rows, used):
        return read("/".join(["id,label,p_1", *rows])).fingerprints(used)

    rows = rows_of(0, decimals, ids)
    used = fingerprints(rows, NOTHING)
    assert len(set(used)) == len(rows)
    reversed_rows = zip(rows[::-1], fingerprints(rows[::-1], used), strict=True)
    assert set(reversed_rows) == set(zip(rows, used, strict=True))
    # The ids start afresh, and at two decimals half of the scores are 0 or 1.
    assert not np.isin(fingerprints(rows_of(1, decimals, ids), used), used).any()
    if ids or decimals > 2:
        longer = fingerprints(rows + rows_of(2, decimals, ids, 900)[600:], used)
        assert np.isin(longer, used).tolist() == [True] * 600 + [False] * 300
