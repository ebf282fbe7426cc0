"""A model-written dataset whose texts and names try to be more than text."""

from tests.building import build, chat, write_messages

HOSTILE = [
    "</td></table><script>document.title=1</script><img src=x onerror=alert(1)>",
    "\x1b[31mred\x00 {{ 7 * 7 }} &amp; <!--",
    "\u202eشكرك جزيل \u2067שלם",
    "e" + "\u0301" * 500,
    "W" * 300_000,
]


def build_hostile(folder):
    talks = [chat(f"opening {n}", text, f"closing {n}") for n in range(12) for text in HOSTILE]
    logs = write_messages(folder / "logs.jsonl", talks, topic=HOSTILE[0])
    copy = write_messages(folder / "copy.jsonl", [*talks[:5], chat("own", "reply")], topic=HOSTILE[-1][:999])
    named = zip((logs, copy), (HOSTILE[0], HOSTILE[2]), strict=True)
    build([{"path": path, "name": name, "keep": ["topic"]} for path, name in named], folder / "out")
    return folder / "out"
