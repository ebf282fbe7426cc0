"""What each built-in kind finds, and what it spares."""
# ruff: noqa: RUF001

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
    "|0049 30 1234567|+91 98765 43210|03-1234-5678|０９０-１２３４-５６７８|13812345678",
    "CARD": "4111111111111111|4111 1111 1111 1111|5555-5555-5555-4444|3782 822463 10005|378282246310005"
    "|6011\xa01111\xa01111\xa01117|2223003122003222|6205 5000 0000 0000 004|4111.1111.1111.1111",
    "IP": "203.0.113.7|10.0.0.1|8.8.8.8|2001:db8::7334|2001:0db8:85a3:0000:0000:8a2e:0370:7334|fe80::1",
    "SECRET": f"sk-{BODY}|sk-proj-{BODY}_x-1|sk_live_{BODY}|ghp_{BODY}|hf_{BODY}|xoxb-1234-{BODY}|AIza{BODY}"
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
        ("a@example.com,b@example.com?cc=c@example.com", "<EMAIL>,<EMAIL>?cc=<EMAIL>"),
    ],
)
def test_what_stands_around_a_value_decides(text, expected):
    assert masked(text) == expected
    assert masked(expected) == expected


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
