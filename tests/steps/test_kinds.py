"""What each built-in kind finds, and what it spares."""
# ruff: noqa: RUF001

import html
import json
from urllib.parse import quote

import pyarrow as pa
import pytest

from turnmill.cleaning.masking.kinds import passes_luhn
from turnmill.cleaning.masking.masker import Masker

# Made of pieces, so that no scanner takes this file for a leak.
BODY = "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0hJ3kL6"
PEM = "-----BEGIN RSA PRIVATE" + f" KEY-----\n{BODY}\n{BODY}"
PRIVATE = {
    "EMAIL": "bob@example.com|Bob.O'Neil+shop@mail.example.co.uk|josé_9@exämple.de|bob%40example.com|a@b.io",
    "PHONE": "415-555-0123|(415) 555-0123|415.555.0123|415 555 0123|1-800-555-0199"
    "|+1 (415) 555-0123|+14155550123|030/12345678|(11) 91234-5678|+49 30 901820"
    "|+44 20 7946 0958|+44 (0)20 7946 0958|020 7946 0958|01632960123|+33 1 23 45 67 89|01.23.45.67.89"
    "|(+49) 171 2345678|0049 30 1234567|+91 98765 43210|03-1234-5678|０９０-１２３４-５６７８|13812345678",
    "CARD": "4111111111111111|4111 1111 1111 1111|5555-5555-5555-4444|3782 822463 10005|378282246310005"
    "|6011\xa01111\xa01111\xa01117|2223003122003222|6205 5000 0000 0000 004|4111.1111.1111.1111"
    "|2200000000000004|8171999927660000|9792020000000001|6759 0000 0000|501800000009|62000000000000000"
    "|6200 0000 0000 0000 05|1354 10014 004955",
    "IP": "203.0.113.7|10.0.0.1|8.8.8.8|2001:db8::7334|2001:0db8:85a3:0000:0000:8a2e:0370:7334|fe80::1",
    "SECRET": f"sk-{BODY}|sk-proj-{BODY}_x-1|sk_live_{BODY}|ghp_{BODY}|hf_{BODY}|xoxb-1234-{BODY}|AIza{BODY}"
    f"|xai-{BODY}|ABSK{BODY}+/{BODY}==|bedrock-api-key-{BODY}|lsv2_pt_{BODY}_0a1b|dapi{'0a1b' * 8}-2"
    f"|GOCSPX-{BODY}|1//0{BODY}"
    f"|AKIAIOSFODNN7EXAMPLE|eyJ{BODY}.eyJ{BODY}.{BODY}|{PEM}|{PEM}\n-----END RSA PRIVATE KEY-----",
}
SPARED = [
    "2024-05-01, 01/05/2024, 01.05.2024, 05-01-2024 10:30, 01.05.2024 10.30, 20240501, 1999-2004",
    "2024-05-01T10:30:00.123456+02:00 at 10:30:45, 09.00-17.00, 0900-1700, 1714559400, 1714559400123",
    "$1,234,567.89, 1.234.567,89 €, 12 345 678 901, €4111111111111111, +10 000 000, 1.200.000.000",
    "version 10.2.3.41, v10.2.3.41, 1.2.3.4, Chrome/120.0.0.0, numpy==1.21.0.1, 10.0.19041.1, 10.2.3.4.5",
    "125+250+1000=1375, 500-200-1000 = -700, 3+14155550123, 2*4111111111111111, 0.4111111111111111",
    "550e8400-e29b-41d4-a716-446655440000, 12345678-4111-1111-1111-111111111111",
    "41111111-1111-1111-1111-111111111111, 00000000-0000-4000-8000-012345678901",
    "4111 1111 1111 1112, 1234567812345670, order 4155550123, ISBN 0306406152, 978-0-306-40615-7, 02134-1234",
    "lodash@4.17.21, logo@2x.png, git@github.com:a/b, @alice, @ 5.pm, a[2000::2], std::vector, 127.0.0.1",
    "sk-learn-is-a-library-for-python, hf_hub_download_with_retries, token = tokenizer.encode(text1)",
    "My password is wrong. password: ${DB_PASSWORD1}, the secret is patience, 37.7749295, +37.77492951",
    "I called about order 1234567890. Call me on 2024-05-01. The phone costs 1299.9900. 10 20 30 40 50",
    'PWD=/home/app, the --password option, input("Password: ").strip("x")',
    "password = sha256(text), id -u a:b",
    "connect(password=password), password: $DB_PASS1, Password: ******",
    "password: 'string', **Password:** none",
    "docker run -u 1000:1000 x, curl -u $USER:$TOKEN, xai-grok-is-a-model-by-them, dapibus, ABSKILLS",
    r"x\n@app.route, 100%25 sure, R&amp;D, a%20b, 812345678901234562, 171455940012346, ?q=125+250+10",
]


def masked(text, masker=Masker()):  # noqa: B008
    return masker(pa.array([text]))[0].as_py()


@pytest.mark.parametrize("kind", PRIVATE)
def test_each_form_is_found_wherever_it_stands(kind):
    frames = [
        "{}",
        "It is {}.",
        "('{}', 2)",
        "7,{},x",
        "请联系{}谢谢",
        r"one\n{}\n, two",
        "<b>{}</b> at 10:30",
    ]
    texts = [frame.format(value) for value in PRIVATE[kind].split("|") for frame in frames]
    expected = [frame.format(f"<{kind}>") for frame in frames] * (len(texts) // len(frames))
    found = Masker()(pa.array(texts)).to_pylist()
    assert [
        (text, got) for text, got, wanted in zip(texts, found, expected, strict=True) if got != wanted
    ] == []


ENCODINGS = {
    "url": lambda text: quote(text, safe=""),
    "url twice": lambda text: quote(quote(text, safe="")),
    "json": lambda text: json.dumps(text)[1:-1].replace("@", r"\u0040").replace("+", r"\u002B"),
    "json twice": lambda text: json.dumps(json.dumps(text)[1:-1].replace("-", r"\u002d"))[1:-1],
    "html": lambda text: html.escape(text).replace("@", "&#64;").replace("+", "&#x2B;").replace(" ", "&#32;"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_each_form_is_found_in_each_encoding_and_the_rest_keeps_its_spelling(encoding):
    encode = ENCODINGS[encoding]
    found = [(kind, value) for kind, values in PRIVATE.items() for value in values.split("|")]
    before, after = encode('Zoë "said"\n'), encode(", 1 < 2")
    texts = pa.array([before + encode(value) + after for _, value in found])
    assert Masker()(texts).to_pylist() == [f"{before}<{kind}>{after}" for kind, _ in found]
    assert masked(encode('密码: "Hunter22"')) == encode('密码: "') + "<SECRET>" + encode('"')


@pytest.mark.parametrize("kind", PRIVATE)
def test_a_fake_is_of_its_kind_and_is_not_faked_again(kind):
    faker, values = Masker(style="fake"), pa.array(PRIVATE[kind].split("|"))
    fakes = faker(values)
    assert set(Masker()(fakes).to_pylist()) == {f"<{kind}>"}
    assert faker(fakes) == fakes
    assert set(fakes.to_pylist()) & set(values.to_pylist()) <= {"203.0.113.7"}


def test_equal_values_have_one_fake_and_others_have_their_own():
    faker = Masker(patterns={"ORDER": r"A-\d+", "CODE": "[A-Z]{5}"}, style="fake")
    for spellings in (
        ["Ann@shop.example", "ann%40shop.example"],
        ["+44 20 7946 0111", "020 7946 0111"],
        ["4111 1111 1111 1111", "4111111111111111"],
    ):
        assert len(set(faker(pa.array(spellings)).to_pylist())) == 1
    for form in ("u{}@shop.example", "020 7946 0{}", "sk-" + BODY + "{}", "A-{}"):
        fakes = faker(pa.array([form.format(number) for number in range(100, 200)]))
        assert (len(set(fakes.to_pylist())), faker(fakes)) == (100, fakes)


def test_allowed_values_stay_however_they_are_spelled():
    masker = Masker(patterns={"ORDER": r"A-\d+"}, allow=("help@shop.example", "+1 800 555 0199", "A-0"))
    kept = "Help@shop.example help%40shop.example, (800) 555-0199, A-0"
    assert masked(f"{kept} myhelp@shop.example A-01", masker) == f"{kept} <EMAIL> <ORDER>"


@pytest.mark.parametrize("text", SPARED)
def test_dates_times_prices_versions_sums_and_uuids_are_spared(text):
    assert masked(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("My phone number is 4155550123, or call 555-0123", "My phone number is <PHONE>, or call <PHONE>"),
        ("In 2024 4111 1111 1111 1111 123 12/27", "In 2024 <CARD> 123 12/27"),
        ("+1 415 555 0123 24 hours, 415-555-0123 415-555-0124", "<PHONE> 24 hours, <PHONE> <PHONE>"),
        ("ping 1.2.3.4, http://203.0.113.7:8080/, 10.0.0.0/24", "ping <IP>, http://<IP>:8080/, <IP>/24"),
        ("postgres://app:s3cret@db.example.com/x", "postgres://app:<SECRET>@db.example.com/x"),
        (f"Authorization: Bearer {BODY}", "Authorization: Bearer <SECRET>"),
        (f'API_KEY="{BODY}" and my password is hunter2.', 'API_KEY="<SECRET>" and my password is <SECRET>.'),
        ("您的新密码是：4&7j#L9请保存", "您的新密码是：<SECRET>请保存"),
        ("020 7946 0149 12 High Street", "<PHONE> 12 High Street"),
        ("+44 20 7946 0148 1400 is a good time", "<PHONE> 1400 is a good time"),
        ("?card=4111+1111+1111+1111&to=a+b@example.com", "?card=<CARD>&to=<EMAIL>"),
        ("LIKE '%4012888888881881%', card 7000000000000005", "LIKE '%<CARD>%', card <CARD>"),
        ("db://app:s3%40c%2Fret@db.example.com", "db://app:<SECRET>@db.example.com"),
        ("**Password:** Hunter22a, **password**: Hunter22", "**Password:** <SECRET>, **password**: <SECRET>"),
        (
            "<b>Password:</b> Hunter22<br>(password: Hunter22)",
            "<b>Password:</b> <SECRET><br>(password: <SECRET>)",
        ),
        ("password: Hunter22b(x) or password: $Hunter22;tail9.", "password: <SECRET> or password: <SECRET>."),
        ("{'new_password': 'sword fish', 'n': 1}", "{'new_password': '<SECRET>', 'n': 1}"),
        (
            f"api_key    = {BODY}, Authorization: Token {BODY}",
            "api_key    = <SECRET>, Authorization: Token <SECRET>",
        ),
        (
            f"Name=a;AccountKey={BODY}==;Pwd=swordfish;User Id=b",
            "Name=a;AccountKey=<SECRET>;Pwd=<SECRET>;User Id=b",
        ),
        (
            f"login --password swordfish --api-key {BODY} -v",
            "login --password <SECRET> --api-key <SECRET> -v",
        ),
        ("DB_PASSWORD=swordfish ?password=Hunter22&n=1", "DB_PASSWORD=<SECRET> ?password=<SECRET>&n=1"),
        ("DB_PASS=swordfish boarding_pass=AB1234", "DB_PASS=<SECRET> boarding_pass=AB1234"),
        ("curl -s \\\n -u 'ann:swordfish' x", "curl -s \\\n -u 'ann:<SECRET>' x"),
        ("curl\n-u ann:swordfish x", "curl\n-u ann:<SECRET> x"),
        ("Call 5550123 or 5550124, or 555 0125", "Call <PHONE> or <PHONE>, or <PHONE>"),
        ("Call 10.2.3.41, 5550123", "Call <IP>, <PHONE>"),
        ("415-555-0123, and we sold 1234567", "<PHONE>, and we sold 1234567"),
        ("4111111111111111, 123456789015", "<CARD>, 123456789015"),
        ("10.2.3.41 runs 1.2.3.4", "<IP> runs 1.2.3.4"),
        ("<PHONE>\n 5550123\n</PHONE>", "<PHONE>\n <PHONE>\n</PHONE>"),
        ("<PHONE>5550123", "<PHONE><PHONE>"),
        (f"<SECRET>{BODY}</SECRET>", "<SECRET><SECRET></SECRET>"),
        (f"curl -u {BODY}: x", "curl -u <SECRET>: x"),
        ("a@example.com,b@example.com?cc=c@example.com", "<EMAIL>,<EMAIL>?cc=<EMAIL>"),
    ],
)
def test_what_stands_around_a_value_decides(text, expected):
    assert masked(text) == expected
    assert masked(expected) == expected


def test_a_value_is_found_whatever_stands_in_the_strings_around_it():
    values = [(kind, value) for kind, own in PRIVATE.items() for value in own.split("|")]
    texts = [each for _, value in values for each in ("x1", f"é\nline 1\r\n{value}", None, value, "2 a")]
    expected = [
        each for kind, _ in values for each in ("x1", f"é\nline 1\r\n<{kind}>", None, f"<{kind}>", "2 a")
    ]
    assert Masker()(pa.array(texts)[3:]).to_pylist() == expected[3:]


def test_an_address_is_found_although_all_its_letters_are_escaped():
    assert masked(json.dumps("иван@почта.рф")) == '"<EMAIL>"'


def test_luhn_fails_on_any_one_wrong_digit():
    card = "378282246310005"
    near = {card[:place] + digit + card[place + 1 :] for place in range(len(card)) for digit in "0123456789"}
    assert [each for each in near if passes_luhn(each)] == [card]


def test_only_the_chosen_kinds_are_masked():
    assert masked("bob@example.com 415-555-0123", Masker(("phone",))) == "bob@example.com <PHONE>"


def test_a_users_pattern_leaves_placeholders_whole():
    masker = Masker(patterns={"ORDER": r"A-\d{6}", "CODE": "[A-Z]{4,}"})
    once = masked("A-123456 SAVE a123456@example.com", masker)
    assert once == masked(once, masker) == "<ORDER> <CODE> <EMAIL>"


def test_a_users_function_sees_each_distinct_text_once_and_first():
    seen = []
    masker = Masker(function=lambda text: seen.append(text) or text.replace("Bob", "<NAME>"))
    texts = pa.array(["Bob, bob@example.com", None, "", "Bob, bob@example.com"])
    assert masker(texts).to_pylist() == ["<NAME>, <EMAIL>", None, "", "<NAME>, <EMAIL>"]
    assert seen == ["Bob, bob@example.com"]
