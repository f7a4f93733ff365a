import gzip

import pytest

from tests.jobs.corpus.files import HEADER, ROWS, delimited, json_lines, pairs, read, records, refusal, write
from tests.tiny import SENTENCES

TEXTS = {
    "a.csv": delimited([HEADER, *ROWS]),
    "a.txt": delimited([HEADER, *ROWS], delimiter="\t", lineterminator="\r\n"),
    "a.jsonl": json_lines(records(ROWS), ensure_ascii=False),
}
WESTERN = [
    "Café",
    "It\u2019s “fine” \u2013 really…",
    "£5 or €6, ½ price, 20°",
    "Größe und Qualität überzeugen, süß!",
    "Ça a été très décevant, à éviter.",
    "¡Qué niño más simpático! ¿Verdad?",
    "Não há opções, péssimo serviço.",
    "Rødgrød med fløde på øen",
    "Hyvää päivää, älä määrää",
]
OTHER = {
    "cp1251": "Это было очень хорошо",
    "cp1253": "Υπέροχη εξυπηρέτηση",
    "cp1250": "Obsługa była świetna, dziękuję",
    "mac_roman": "The café wasn\u2019t open",
    "big5": "這家餐廳的服務非常好",
    "gbk": "这家餐厅的服务非常好",
    "shift_jis": "とても美味しかったです",
    "euc_kr": "음식이 정말 맛있었어요",
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_usual_encodings_give_the_same_rows_packed_or_not(name, encoding):
    data = TEXTS[name].encode(encoding)
    assert pairs(write(name, data)) == pairs(write(name + ".gz", gzip.compress(data))) == ROWS


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_with_a_notice(text):
    """One accent in a file of a few words fits other code pages just as well, so this file has some more rows."""
    rows = [(text, "a"), *((sentence, label) for sentence, label in SENTENCES[:20])]
    corpus = read(write("a.tsv", delimited([HEADER, *rows], delimiter="\t").encode("cp1252")))
    assert corpus.rows[0].text == text
    assert "If " in corpus.notices[0] and "--encoding" in corpus.notices[0]


@pytest.mark.parametrize(("encoding", "text"), OTHER.items())
def test_another_code_page_is_detected_or_can_be_named(encoding, text):
    name = write("a.tsv", f"text\tlabel\n{text}\ta\n".encode(encoding))
    assert pairs(name, "--encoding", encoding) == [(text, "a")]
    if encoding == "shift_jis":  # chardet needs more than this one line
        assert "--encoding" in read(name).notices[0]
    else:
        assert pairs(name) == [(text, "a")]


def test_a_windows_1252_file_may_end_in_an_accent():
    name = write("a.csv", "label,text\na,A fine café".encode("cp1252"))
    assert pairs(name) == pairs(name, "--encoding", "cp1252") == [("A fine café", "a")]


def test_a_named_encoding_leaves_unicode_files_alone():
    assert pairs(write("a.csv", TEXTS["a.csv"]), "--encoding", "cp1251") == ROWS


def test_one_bad_byte_in_utf_8_is_refused_and_does_not_garble_the_rest():
    name = write("a.csv", "text,label\nnaïve café,a\n".encode() + b"caf\xe9,b\n")
    assert "a.csv, line 3 is not valid UTF-8" in refusal(name)


def test_truncated_utf_16_is_refused_with_its_line():
    assert "line 2 is not valid UTF-16" in refusal(write("a.csv", "text,label\nfine,abc".encode("utf-16")[:-1]))
