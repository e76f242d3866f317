"""CSV and JSON Lines as people save them."""

import gzip
import math

import pytest
import torch
from samples import lists, save, stored_rows

import lockstep as ls
from lockstep.datasets.formats import text

CLEAN = "id,size,ok,name\n1,0.5,true,Zoë\n2,1200.25,false,NA\n3,-3,true,x y\n"
EXPECTED = {"id": [1, 2, 3], "size": [0.5, 1200.25, -3], "ok": [True, False, True], "name": ["Zoë", "NA", "x y"]}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ", ").replace("x y", '"x y"'),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Sizes, by name\n\n" + CLEAN,
        "Sizes,,,\nExported 2024,,,\n,,,\n" + CLEAN,
        "\n" + CLEAN.replace("\n2", "\n,,,\n\n  \n2") + ",,,\n\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("true", "TRUE").replace("false", "False"),
        CLEAN.replace("1200.25", '"1,200.25"'),
        CLEAN.replace("id,size", " id , size ").replace("0.5", " .5 "),
        "".join(f"{i - 1 if i else ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    ],
)
def test_a_csv_reads_as_its_clean_twin(content):
    assert lists(ls.read(save("a.CSV", content))) == EXPECTED


def test_options_say_what_cannot_be_seen():
    assert lists(ls.read(save("a.csv", CLEAN.encode("utf-16")), encoding="utf-16")) == EXPECTED
    assert lists(ls.read(save("a.tsv.gz", gzip.compress(CLEAN.replace(",", "\t").encode())))) == EXPECTED
    assert lists(ls.read(save("a.txt", CLEAN.partition("\n")[2]), format="csv", names=list(EXPECTED))) == EXPECTED
    assert lists(ls.read(save("a.csv", "2023,2024\n1,2\n"), header_line=1)) == {"2023": [1], "2024": [2]}
    assert lists(ls.read(save("a.csv", "a;b\n1,234;5\n"), decimal=",")) == {"a": [1.234], "b": [5]}
    assert lists(ls.read(save("a.csv", "a,b\n1,2\n3,x\n4,5\n"), types={"a": float, "b": str}))["b"] == ["2", "x", "5"]
    assert lists(ls.read(save("a.tsv", 'a\tb\n"x" y\t1\n"z\t2\n'), quoting=False))["a"] == ['"x" y', '"z']
    assert lists(ls.read(save("a.csv", 'a,b\n1,"say \\"hi\\", ok"\n'), escape="\\"))["b"] == ['say "hi", ok']
    assert lists(ls.read(save("a.csv", 'a\n1\n""\n\n2\n'), fill={"a": 0})) == {"a": [1, 0, 2]}
    assert lists(ls.read(save("a.jsonl", '{"a": [1]}\n{"a": null}'), fill={"a": []}))["a_lengths"] == [1, 0]
    filled = lists(ls.read(save("a.csv", "a,b\n1,\n,2\n"), fill={"a": -1, "b": math.nan}))
    assert filled["a"] == [1, -1] and math.isnan(filled["b"][0])


def test_files_that_spell_and_order_their_columns_differently():
    save("d/a.csv", "id,Size\n1,2\n")
    save("d/b.csv", "SIZE;ID\n7;3\n")
    save("d/empty.csv", "")
    save("d/only-header.csv", "id,size\n")
    assert lists(ls.read("d")) == {"id": [1, 3], "Size": [2, 7]}
    assert lists(ls.read("d", columns=["size"])) == {"size": [2, 7]}


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_many_small_files(suffix):
    for i in range(150):
        title = "Title\n" * (i // 50) + "a;b\n" if i % 70 else "b;a\n"
        save(f"d/{i:03}.{suffix}", f"{title}{i};{i}" if suffix == "csv" else f'{{"a": {i}, "b": {i}}}')
    save(f"d/100x.{suffix}", "")
    assert lists(ls.read("d")) == {"a": list(range(150)), "b": list(range(150))}
    save(f"d/077.{suffix}", "Title\na;b\n1;" if suffix == "csv" else '{"a": 1}')
    with pytest.raises(ls.Refused, match=rf"'b'.* of \S*077\.{suffix}"):
        lists(ls.read("d"))


def test_a_column_is_found_in_any_letter_case():
    data = ls.read(save("a.csv", "ID,Size,Remarks\n1,2,\n")).filter(lambda row: row["id"]).select("size", "remarks")
    for made in (data, data.map(lambda row: {**row, "twice": 2 * row["size"]}).augment(dict)):
        assert (stored_rows(made)["size"].item(), stored_rows(made).get("REMARKS")) == (2, [""])
        assert "id" not in stored_rows(made)


def test_the_index_of_pandas_and_of_r_is_no_column():
    assert lists(ls.read(save("a.csv", ",0\n0,1.5\n1,2.5\n"))) == {"0": [1.5, 2.5]}
    assert lists(ls.read(save("a.tsv", '"x"\t"y"\n"a"\t1\t2\n"b"\t3\t4\n'))) == {"x": [1, 3], "y": [2, 4]}
    assert lists(ls.read(save("a.csv", "Our cities\nname,city\nAnn,Rome\n"))) == {"name": ["Ann"], "city": ["Rome"]}


def test_text_stays_text():
    content = 'zip,long,note\n01234,12345678901234567890,"two\nlines, ""quoted"""\n99999,1,5 inch"\n1,2,\n'
    assert lists(ls.read(save("a.csv", content))) == {
        "zip": ["01234", "99999", "1"],
        "long": ["12345678901234567890", "1", "2"],
        "note": ['two\nlines, "quoted"', '5 inch"', ""],
    }


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(text, "MOST_LINE_BYTES", 400)


def test_types_that_change_far_down(small_chunks):
    batch = stored_rows(ls.read(save("a.csv", "x,note\n" + '1,"a\nb"\n' * 500 + "1.5,c\n")))
    assert batch["x"].dtype == torch.float64 and batch["x"].sum() == 501.5 and batch["note"][499] == "a\nb"
    lines = '{"x": 1, "t": [], "d": "2024-01-01"}\n' * 500 + '{"x": 1.5, "t": [7, 8], "d": "soon", "late": "yes"}\n'
    batch = lists(ls.read(save("a.jsonl", lines)))
    assert (sum(batch["x"]), batch["t"][-1], batch["t_lengths"][0]) == (501.5, [7, 8], 0)
    assert (batch["d"][0], batch["late"][0], batch["late"][-1]) == ("2024-01-01", None, "yes")


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [("1", "007", "007"), ("1", "-2.5", -2.5), ("1.5", "1e3", 1000), ("1000", '"1,000.5"', 1000.5), ("1", " 2 ", 2)],
)
def test_the_last_of_many_cells_counts_too(first, last, expected):
    assert lists(ls.read(save("a.csv", "a,b\n" + f"{first},0\n" * 500 + f"{last},0\n")))["a"][-1] == expected


def test_json_lines_from_windows():
    content = '\ufeff{"id": 1, "v": [1.5]}\r\n\r\n  {"V": [2], "ID": 2}\r\n'
    assert lists(ls.read(save("a.NDJSON", content))) == {"id": [1, 2], "v": [[1.5], [2]]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a,b\n1,2\n3,\n", r"'b' has missing values, first in row 2 of .*a\.csv"),
        ("a.csv", "a,b\n1,2\n3,NaN\n", "'b' has missing values"),
        ("a.csv", "a,b\n" + "1,2\n" * 500 + "3,12 kg\n", r"'b' has '12 kg' in row 501 of .*a\.csv"),
        ("a.csv", "a,b\n1,$2\n3,$4\n", r"'b' has '\$2' in row 1"),
        ("a.csv", "a;b\n1,234;2\n", "'a' has '1,234' .* decimals or for thousands"),
        ("a.csv", "a;b\n1.234;2\n", "decimals or for thousands"),
        ("a.csv", "a,b\n1,2\n3,4\n5\n6,7\n", r"a\.csv has a row of 1 cells under a header of 2"),
        ("a.csv", 'a,b\n1,"x\n2,y\n3,z\n', "quote that is not closed"),
        ("a.csv", 'a,b\n1,"x\n2,y\n3,"z"\n', "quote that is not closed"),
        ("a.csv", "1,x\n2,y\n", "seems to have no header"),
        ("a.csv", "a,A\n1,2\n", "two columns named"),
        ("a.csv", "a,,c\n1,2,3\n", "Column 2 of .* has no name"),
        ("a.csv", "a,b\n1,é\n".encode("cp1252"), "not utf-8 text.*encoding="),
        ("a.csv", "a,b\n1,2\n".encode("utf-16-le"), "not utf-8 text"),
        ("a.csv", "a,b\n1,x\n2," + "y" * 1000 + "\n", "has a row of more than"),
        ("a.csv", "a,b\n", "has no rows"),
        ("a.jsonl", '{"a": 1, "b": 1}\n{"b": 2}\n', r"'a' of .*a\.jsonl has missing values"),
        ("a.jsonl", '{"a": 1, "b": 1}\n' * 100 + '{"b": 2}\n', "'a' of .* has missing values"),
        ("a.jsonl", '{"a": 1}\n{"a": "1"}\n', "'a' of .* more than one type"),
        ("a.jsonl", '{"a": 1, "b": 1}\n' * 100 + '{"a": [1], "b": 1}\n' * 100, "'a' of .* more than one type"),
        ("a.jsonl", '{"a": 1}\n\n{"a": \n', r"Line 3 of .*a\.jsonl is not one JSON object"),
        ("a.jsonl", '{"a": NaN, "b": "NaN"}\n{"a": 1}\n', "'a' of .* has missing values"),
        ("a.jsonl", '{"a": 1}\n{"a": 12345678901234567890}\n', "'a' of .* beyond 64 bits"),
        ("a.jsonl", '{"a": [1]}\n{"a": null}\n', r"Give fill={'a': \[\]}"),
        ("a.csv", "text,label,,\na,pos,,\nb,pos,check,this\nc,neg,,\n", "Column 3 of .* has no name"),
        ("a.csv", "name,age,\na,1,\nb,NA,ask\nc,3,\n", "Column 3 of .* has no name"),
        ("a.csv", "genres\nA|B\nC|D\nE|F\n", "could be line 1 or line 2"),
        ("a.csv", "Exported:,Monday\n\nname,city\nAnn,Rome\n", "could be line 1 or line 3"),
        ("a.csv", "a,true\nb,false\n", "seems to have no header"),
        ("a.csv", "a,NA\nb,2\nc,3\n", "seems to have no header"),
        ("a.tsv", 'text\tn\n"open\t1\nfine\t0\nit is 5"\t0\n', "quoting=False"),
        ("a.tsv", 'text\tn\n"Great" film\t1\n', "quoting=False"),
        ("a.tsv", "a\tb\n1.234\t1,5\n", "'a' has '1.234' .* decimals or for thousands"),
        ("a.jsonl", '[{"a": 1}]\n', "it is a list"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(name, content, message, small_chunks):
    with pytest.raises(ls.Refused, match=message):
        stored_rows(ls.read(save(name, content)))


def test_a_faulty_column_matters_only_if_it_is_used(small_chunks):
    save("a.csv", "a,b,c\n" + "1,2,3\n" * 200 + "4,,x\n")
    save("a.jsonl", '{"a": 1, "b": 2, "c": 3}\n' * 200 + '{"a": 4, "c": "x"}\n')
    for name in ("a.csv", "a.jsonl"):
        assert lists(ls.read(name).select("a")) == lists(ls.read(name, columns=["a"])) == {"a": [1] * 200 + [4]}
