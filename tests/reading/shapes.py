"""Model-written records in the shapes that publishers and products use, and the turns that each gives."""

# ruff: noqa: E501 - a table, with one shape a line where it can be
import json
from typing import Any, NamedTuple

from tests.reading.support import chat, lines

Q, A, Q2, A2 = "Where is my order?", "It ships today.", "Can I cancel it?", "Yes, until noon."
CHAT = [f"user: {Q}", f"assistant: {A}"]
LONG_CHAT = [*CHAT, f"user: {Q2}", f"assistant: {A2}"]
NAMELESS = [f": {Q}", f": {A}"]
SUPPORT = [f"customer/user: {Q}", f"agent/assistant: {A}"]
MESSAGES = chat(Q, A)["messages"]


class Shape(NamedTuple):
    file: str
    content: Any
    script: list
    settings: dict = {}  # noqa: RUF012


def _oasst(key, parent, text, role, **more):
    return {"message_id": key, "parent_id": parent, "user_id": "u1", "text": text, "role": role, **more}


SHAPES = {
    "messages": Shape("a.jsonl", lines(chat(Q, A), chat(Q, A)), [CHAT, CHAT]),
    "messages in an array": Shape("a.json", [chat(Q, A), chat(Q, A)], [CHAT, CHAT]),
    "one object": Shape("a.json", chat(Q, A, id=7), [CHAT]),
    "objects one after another": Shape("a.jsonl", json.dumps(chat(Q, A), indent=2) * 2, [CHAT, CHAT]),
    "lines with commas": Shape("a.json", lines(chat(Q, A), chat(Q, A)).replace("\n", ",\n"), [CHAT, CHAT]),
    "lines named .json": Shape("a.json", lines(chat(Q, A), chat(Q, A)), [CHAT, CHAT]),
    "array named .jsonl": Shape("a.jsonl", json.dumps([chat(Q, A), chat(Q, A)]), [CHAT, CHAT]),
    "array of one record a line": Shape("a.json", f"[{json.dumps(chat(Q, A))},\n{json.dumps(chat(Q, A))}\n]", [CHAT, CHAT]),
    "no extension": Shape("part-00000", lines(chat(Q, A)), [CHAT]),
    "wrapped": Shape("a.json", {"version": 2, "data": [chat(Q, A)], "tags": ["x"]}, [CHAT]),
    "wrapped twice": Shape("a.json", {"export": {"conversations": [chat(Q, A), chat(Q, A)]}}, [CHAT, CHAT]),
    "wrapped as conversations": Shape("a.json", {"conversations": [chat(Q, A), chat(Q, A)]}, [CHAT, CHAT]),
    "wrapped pairs": Shape("a.json", {"data": [{"question": Q, "answer": A}] * 2}, [CHAT, CHAT]),
    "wrapped and keyed": Shape("a.json", {"n": 2, "dialogues": {"d1": chat(Q, A), "d2": chat(Q, A)}}, [CHAT, CHAT]),
    "keyed lists": Shape("a.json", {"d1": MESSAGES, "d2": MESSAGES}, [CHAT, CHAT]),
    "keyed by words": Shape("a.json", {"late": MESSAGES, "lost": MESSAGES}, [CHAT, CHAT]),
    "keyed objects": Shape("a.json", {"late": chat(Q, A), "lost": chat(Q, A)}, [CHAT, CHAT]),
    "bare lists": Shape("a.jsonl", lines(MESSAGES, MESSAGES), [CHAT, CHAT]),
    "array of bare lists": Shape("a.json", [MESSAGES, MESSAGES], [CHAT, CHAT]),
    "bare list as a file": Shape("a.json", MESSAGES, [CHAT]),
    "bare speakers as a file": Shape("a.json", [{"speaker": "customer", "text": Q}, {"speaker": "agent", "text": A}], [SUPPORT], {"layout": "turns"}),
    "bare pairs as a file": Shape("a.json", [["customer", Q], ["agent", A]], [SUPPORT]),
    "nested path": Shape("a.jsonl", lines({"request": {"body": chat(Q, A)}}), [CHAT]),
    "own names": Shape(
        "a.jsonl",
        lines({"a": {"b": [{"p": {"k": "customer"}, "t": Q, "u": Q2}, {"p": {"k": "agent"}, "t": A, "u": A2}]}}),
        [SUPPORT],
        {"fields": {"turns": "a.b", "speaker": "p.k", "text": "t"}},
    ),
    "speaker known by its values": Shape("a.jsonl", lines({"turns": [{"spk": "customer", "text": Q}, {"spk": "agent", "text": A}]}), [SUPPORT]),
    "ShareGPT with a system prompt": Shape(
        "a.json",
        [{"system": "Be brief.", "conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]}],
        [["system: Be brief.", f"human/user: {Q}", f"gpt/assistant: {A}"]],
    ),
    "UltraChat": Shape("a.jsonl", lines({"id": "0", "data": [Q, A]}, {"id": "1", "data": [Q, A]}), [NAMELESS] * 2),
    "UltraChat with roles": Shape("a.jsonl", lines({"id": "0", "data": [Q, A, Q2, A2]}), [LONG_CHAT], {"roles": {"first": "user", "second": "assistant"}}),
    "UltraChat 200k": Shape("a.jsonl", lines(chat(Q, A, prompt=Q, prompt_id="ab12")), [CHAT]),
    "WildChat": Shape(
        "a.jsonl",
        lines({
            "conversation_hash": "ab12", "model": "m", "turn": 1, "language": "English",
            "conversation": [{**each, "language": "English", "toxic": False, "header": {"agent": "x"}} for each in MESSAGES],
            "openai_moderation": [{"categories": {"hate": False}, "flagged": False}] * 2,
        }),
        [CHAT],
    ),
    "DailyDialog": Shape("a.jsonl", lines({"dialog": [Q, A], "act": [1, 2], "emotion": [0, 0]}), [NAMELESS]),
    "DailyDialog text": Shape("dialogues_text.txt", f"{Q} __eou__ {A} __eou__\n" * 2, [NAMELESS] * 2),
    "SODA": Shape("a.json", [{"dialogue": [Q, A], "speakers": ["Ana", "Bo"], "narrative": Q2}], [[f"Ana: {Q}", f"Bo: {A}"]]),
    "one object of parallel lists": Shape("a.json", {"dialogue": [Q, A], "speakers": ["Ana", "Bo"]}, [[f"Ana: {Q}", f"Bo: {A}"]]),
    "MultiWOZ on the Hub": Shape(
        "a.jsonl",
        lines({"dialogue_id": "x", "services": ["taxi"], "turns": {"turn_id": ["0", "1"], "speaker": [0, 1], "utterance": [Q, A]}}),
        [[f"0/user: {Q}", f"1/assistant: {A}"]],
        {"roles": {0: "user", 1: "assistant"}},
    ),
    "PersonaChat": Shape(
        "a.json",
        {"train": [{"personality": [Q2], "history": [Q, A]}], "valid": [{"personality": [Q2], "history": [Q2, A2]}]},
        [NAMELESS],
        {"fields": {"records": "train"}},
    ),
    "labelled strings": Shape("a.jsonl", lines({"dialogue": [f"customer: {Q}", f"agent: {A}"]}), [SUPPORT]),
    "Capybara": Shape("a.jsonl", lines({"source": "x", "conversation": [{"input": Q, "output": A}, {"input": Q2, "output": A2}]}), [LONG_CHAT]),
    "Gradio history": Shape("a.jsonl", lines({"history": [[Q, A], [Q2, A2]]}), [LONG_CHAT]),
    "Gemini": Shape(
        "a.jsonl",
        lines({
            "systemInstruction": {"role": "system", "parts": [{"text": "Be brief."}]},
            "contents": [{"role": "user", "parts": [{"text": Q}]}, {"role": "model", "parts": [{"text": A}]}],
        }),
        [["system: Be brief.", f"user: {Q}", f"model/assistant: {A}"]],
    ),
    "Zendesk": Shape(
        "a.jsonl",
        lines({
            "id": 35, "subject": "Order", "description": Q, "tags": ["late"],
            "comments": [{"id": at, "author_id": at, "body": text, "html_body": f"<p>{text}</p>", "public": True} for at, text in enumerate([Q, A])],
        }),
        [[f"0: {Q}", f"1: {A}"]],
    ),
    "Discord": Shape(
        "a.json",
        {
            "guild": {"id": "1", "name": "Shop"}, "channel": {"id": "2", "name": "help"},
            "messages": [{"id": "9", "type": "Default", "content": text, "author": {"id": "3", "name": name}, "embeds": []} for name, text in (("ana", Q), ("bo", A))],
            "messageCount": 2,
        },
        [[f"ana: {Q}", f"bo: {A}"]],
    ),
    "Telegram": Shape(
        "result.json",
        {"name": "Bo", "type": "personal_chat", "id": 5, "messages": [
            {"id": 1, "type": "message", "from": "Ana", "text": Q},
            {"id": 2, "type": "message", "from": "Bo", "text": ["It ships ", {"type": "bold", "text": "today"}, "."]},
        ]},
        [[f"Ana: {Q}", f"Bo: {A}"]],
    ),
    "Slack": Shape(
        "2024-03-01.json",
        [
            {"type": "message", "user": "U2", "text": A, "ts": "1709280000.000200", "attachments": [{"text": Q2}]},
            {"type": "message", "user": "U1", "text": Q, "ts": "1709280000.000100", "replies": [{"user": "U2", "ts": "1"}]},
        ],
        [[f"U1: {Q}", f"U2: {A}"]],
        {"fields": {"id": []}},
    ),
    "turns in a cell": Shape("a.csv", 'id,messages\n1,"' + json.dumps(MESSAGES).replace('"', '""') + '"\n', [CHAT]),
    "turns in a cell from pandas": Shape("a.csv", f'id,messages\n1,"{MESSAGES!r}"\n', [CHAT]),
    "Alpaca": Shape(
        "a.json",
        [{"instruction": Q, "input": "", "output": A, "text": "x"}, {"instruction": Q, "input": "No. 5", "output": A, "text": "x"}],
        [CHAT, [f"user: {Q}\nNo. 5", f"assistant: {A}"]],
    ),
    "Alpaca with history": Shape("a.json", [{"instruction": Q2, "input": "", "output": A2, "history": [[Q, A]]}], [LONG_CHAT]),
    "Dolly": Shape("a.jsonl", lines({"instruction": Q, "context": "No. 5", "response": A, "category": "qa"}), [[f"user: {Q}\nNo. 5", f"assistant: {A}"]]),
    "OpenOrca": Shape(
        "a.jsonl",
        lines(*({"id": "t0.1", "system_prompt": prompt, "question": Q, "response": A} for prompt in ("Be brief.", ""))),
        [["system: Be brief.", *CHAT], CHAT],
    ),
    "prompt and completion": Shape("a.jsonl", lines({"prompt": Q, "completion": A}), [CHAT]),
    "a number as the answer": Shape("a.jsonl", lines({"question": Q, "answer": 42}), [[CHAT[0], "assistant: 42"]]),
    "TRL conversational": Shape("a.jsonl", lines({"prompt": chat(Q, A, Q2)["messages"], "completion": [{"role": "assistant", "content": A2}]}), [LONG_CHAT]),
    "messages and a response": Shape("a.jsonl", lines(chat(Q, A, Q2, response=A2)), [LONG_CHAT]),
    "context list and response": Shape("a.jsonl", lines({"context": [Q, A, Q2], "response": A2}), [[*NAMELESS, f": {Q2}", f"assistant: {A2}"]]),
    "chosen": Shape("a.jsonl", lines({"prompt": Q, "chosen": A, "rejected": A2}), [CHAT], {"fields": {"continuation": "chosen"}}),
    "translation": Shape("a.jsonl", lines({"translation": {"en": Q, "de": A}}), [CHAT], {"fields": {"context": "translation.en", "continuation": "translation.de"}}),
    "joined context": Shape(
        "a.jsonl",
        lines({"context": A2, "question": Q, "answers": {"text": [A, A2]}}),
        [[f"user: {A2}\n{Q}", f"assistant: {A}"]],
        {"fields": {"context": ["context", "question"], "continuation": "answers.text.1"}},
    ),
    "columns from pandas": Shape("a.json", {"question": {"0": Q, "1": Q2}, "answer": {"0": A, "1": A2}}, [CHAT, LONG_CHAT[2:]]),
    "columns as lists": Shape("a.json", {"question": [Q, Q2], "answer": [A, A2]}, [CHAT, LONG_CHAT[2:]]),
    "pairs as arrays": Shape("a.jsonl", lines([Q, A], [Q, A]), [CHAT, CHAT], {"layout": "pairs"}),
    "user and bot columns": Shape("a.csv", f"User,Bot\n{Q},{A}\n", [CHAT]),
    "own columns": Shape("a.csv", f"en,de\n{Q},{A}\n", [CHAT], {"fields": {"context": "en", "continuation": "de"}}),
    "no header": Shape("a.tsv", f"{Q}\t{A}\n{Q2}\t{A2}\n", [CHAT, LONG_CHAT[2:]]),
    "no header, named .txt": Shape("a.txt", f"{Q}\t{A}\n{Q2}\t{A2}\n", [CHAT, LONG_CHAT[2:]]),
    "no header, by number": Shape("a.csv", "x,cat,chat\ny,dog,chien\n", [["user: cat", "assistant: chat"], ["user: dog", "assistant: chien"]], {"fields": {"context": 2, "continuation": 3}}),
    "rows in order": Shape("a.csv", f"ticket_id,turn,sender,body\n7,10,agent,{A}\n7,9,customer,{Q}\n", [SUPPORT]),
    "rows without an order": Shape(
        "a.csv",
        f"Conversation ID,Speaker,Text\n7,customer,{Q}\n8,customer,{Q2}\n7,agent,{A}\n",
        [SUPPORT, [f"customer/user: {Q2}"]],
    ),
    "rows with a date and a time": Shape("a.csv", f"chat_id,date,time,speaker,text\n7,2024-03-02,00:10,agent,{A}\n7,2024-03-01,23:50,customer,{Q}\n", [SUPPORT]),
    "rows with random turn ids": Shape("a.jsonl", lines(*({"session_id": 1, "turn_id": key, **each} for key, each in zip(("zq", "ab"), MESSAGES, strict=True))), [CHAT]),
    "wrapped rows": Shape("a.json", {"messages": [{"conversation_id": key, **each} for key in "ab" for each in MESSAGES]}, [CHAT, CHAT]),
    "rows that quote others": Shape(
        "a.csv",
        f"chat_id,id,reply_to,speaker,text\n1,1,,user,{Q}\n1,2,,assistant,{A}\n1,3,1,user,{Q2}\n",
        [LONG_CHAT[:3]],
    ),
    "MELD": Shape(
        "a.csv",
        f"Sr No.,Utterance,Speaker,Emotion,Dialogue_ID,Utterance_ID,StartTime\n1,{Q},Ana,joy,0,0,\"00:16:16,059\"\n2,{A},Bo,joy,0,1,\"0:16:21,940\"\n",
        [[f"Ana: {Q}", f"Bo: {A}"]],
    ),
    "oasst2 rows": Shape(
        "a.jsonl",
        lines(
            _oasst("m1", None, Q, "prompter", rank=None, message_tree_id="m1"),
            _oasst("m2", "m1", A2, "assistant", rank=1, message_tree_id="m1"),
            _oasst("m3", "m1", A, "assistant", rank=0, message_tree_id="m1"),
        ),
        [[f"prompter/user: {Q}", f"assistant: {A}"]],
    ),
    "support on Twitter": Shape(
        "a.csv",
        f"tweet_id,author_id,inbound,text,in_response_to_tweet_id\n2,Shop,False,{A},1.0\n1,115,True,{Q},\n",
        [[f"115: {Q}", f"Shop: {A}"]],
    ),
    "hh-rlhf": Shape(
        "a.jsonl",
        lines({"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}\n\nCarrier: DHL", "rejected": f"\n\nHuman: {Q}\n\nAssistant: {A2}"}),
        [[f"Human/user: {Q}", f"Assistant/assistant: {A}\n\nCarrier: DHL"]],
        {"fields": {"text": "chosen"}},
    ),
    "Guanaco": Shape("a.jsonl", lines({"text": f"### Human: {Q}### Assistant: {A}"}), [[f"Human/user: {Q}", f"Assistant/assistant: {A}"]]),
    "DialogSum": Shape(
        "a.jsonl",
        lines({"fname": "t0", "dialogue": f"#Person1#: {Q}\n#Person2#: {A}", "summary": Q2}),
        [[f"Person1: {Q}", f"Person2: {A}"]],
    ),
    "SAMSum": Shape("a.json", [{"id": "1", "summary": Q2, "dialogue": f"Ana: {Q}\r\nBo: {A}"}], [[f"Ana: {Q}", f"Bo: {A}"]]),
    "transcript beside its agent": Shape("a.csv", f'agent,transcript\nBo,"customer: {Q}\nagent: {A}"\n', [SUPPORT]),
    "transcript file": Shape(
        "call.txt",
        f"Dr. Lee: {Q}\r\n\r\nPatient: {A}\r\nNote: at 10:30\r\nThe problem is: none\r\nDr. Lee: {Q2}\r\n",
        [[f"Dr. Lee: {Q}", f"Patient: {A}\nNote: at 10:30\nThe problem is: none", f"Dr. Lee: {Q2}"]],
    ),
    "two-line transcript file": Shape("call.txt", f"Doctor: {Q}\nPatient: {A}\n", [[f"Doctor: {Q}", f"Patient: {A}"]]),
    "tabbed transcript file": Shape("call.txt", f"customer:\t{Q}\nagent:\t{A}\n", [SUPPORT]),
    "bracket labels": Shape("chat.log", f"[customer] {Q}\n[agent] {A}\nRef: 12\n", [[SUPPORT[0], SUPPORT[1] + "\nRef: 12"]]),
    "a third speaker": Shape("a.txt", f"User: {Q}\nAgent: {A}\nSupervisor: {A2}\n", [[f"User/user: {Q}", f"Agent/assistant: {A}", f"Supervisor: {A2}"]]),
    "a notice before a chat": Shape("a.txt", f"System: Hi.\nUser: {Q}\nAna: {A}\n", [["System/system: Hi.", f"User/user: {Q}", f"Ana: {A}"]]),
    "listed speakers": Shape("a.txt", f"Ana: {Q}\nBo: {A}\nCarrier: DHL\n", [[f"Ana: {Q}", f"Bo: {A}\nCarrier: DHL"]], {"speakers": ["Ana", "Bo"]}),
    "WhatsApp": Shape(
        "chat.txt",
        f"14/03/2024, 10:02 - Ana: {Q}\n14/03/2024, 10:03 - Bo Li: {A}\n14/03/2024, 10:04 - Ana: {Q2}\n",
        [[f"Ana: {Q}", f"Bo Li: {A}", f"Ana: {Q2}"]],
    ),
    "Chinese labels": Shape("a.txt", "医生\uff1a哪里不舒服\n病人\uff1a头疼\n医生\uff1a多久了\n", [["医生: 哪里不舒服", "病人: 头疼", "医生: 多久了"]]),
    "own separator": Shape("a.csv", f"id,log\n1,customer: {Q} ## agent: {A}\n", [SUPPORT], {"separator": "##"}),
    "separator lines": Shape("a.txt", f"{Q}\n---\n{A}\n", [NAMELESS], {"separator": "---"}),
    "statements": Shape("a.txt", f'"{Q}" she said\n\nUpdate: {A}\n[sic] {A2}\n', [[f': "{Q}" she said'], [f": Update: {A}"], [f": [sic] {A2}"]]),
    "statements with commas": Shape("a.txt", f"{A2}\n{A2}\n", [[f": {A2}"]] * 2),
    "statements as JSON": Shape("a.jsonl", lines(Q, A), [[f": {Q}"], [f": {A}"]]),
    "statements in an array": Shape("a.json", [Q, A], [[f": {Q}"], [f": {A}"]]),
    "statements with metadata": Shape("a.jsonl", lines({"id": 1, "text": Q, "url": "x"}), [[f": {Q}"]]),
    "one column": Shape("a.csv", f'text\n{Q}\n"{A2}"\n', [[f": {Q}"], [f": {A2}"]]),
    "one column without a header": Shape("a.csv", f'{Q}\n"{A2}"\n', [[f": {Q}"], [f": {A2}"]]),
    "a speaker called agent": Shape("a.json", {"t_1": {"content": [{"message": Q, "agent": "agent_1"}, {"message": A, "agent": "agent_2"}]}}, [[f"agent_1: {Q}", f"agent_2: {A}"]]),
    "a meeting with queries about it": Shape("a.json", {"query_list": [{"query": Q2, "answer": A2}], "meeting_transcripts": MESSAGES}, [CHAT]),
    "a system prompt in an exchange": Shape("a.jsonl", lines({"conversation": [{"system": "Help.", "input": Q, "output": A}]}), [["system: Help.", *CHAT]]),
    "pandas split": Shape("a.json", {"columns": ["question", "answer"], "index": [0, 1], "data": [[Q, A], [Q, A]]}, [CHAT, CHAT]),
    "one line with a list of strings": Shape("a.jsonl", lines([Q, A]), [NAMELESS]),
    "utterance ids": Shape("a.csv", f"Speaker,Utterance,Dialogue_ID,Utterance_ID\nagent,{A},0,10\ncustomer,{Q},0,9\n", [SUPPORT]),
    "a role on few turns": Shape("a.jsonl", lines({"turns": [{"sender": "Ana", "text": Q}, {"sender": "Bo", "text": A, "role": "host"}, {"sender": "Ana", "text": Q2}]}), [[f"Ana: {Q}", f"Bo: {A}", f"Ana: {Q2}"]]),
    "exchanges with the system first": Shape("a.jsonl", lines({"dialogue": [{"system_transcript": Q, "transcript": A}]}), [CHAT], {"fields": {"turns": "dialogue", "context": "system_transcript", "continuation": "transcript"}}),
    "pairs of known words": Shape("a.tsv", f"{Q}\t{A}\n{Q}\t{A}\ndate\tday\n", [CHAT, CHAT, ["user: date", "assistant: day"]]),
    "a tiny transcript": Shape("a.txt", "Ana: hi\nBo: hello\n", [["Ana: hi", "Bo: hello"]]),
    "a heading in another style": Shape("a.txt", f"[Intro]\ncustomer: {Q}\nagent: {A}\n", [[": [Intro]", *SUPPORT]]),
    "a date above a transcript": Shape("a.txt", f"Date: today\n[customer] {Q}\n[agent] {A}\n", [[": Date: today", *SUPPORT]]),
    "long labels": Shape("a.txt", f"Ana (host): {Q}\nBo van Dijk: {A}\nAna (host): {Q2}\n", [[f"Ana (host): {Q}", f"Bo van Dijk: {A}", f"Ana (host): {Q2}"]]),
    "a phone's chat export": Shape("a.txt", f"12/31/23, 9:15 PM - Ana 😀: {Q}\n12/31/23, 9:16 PM - +1 555 0100: {A}\n", [[f"Ana 😀: {Q}", f"+1 555 0100: {A}"]]),
    "a user id on every row": Shape("a.csv", f"chat_id,user_id,type,message\n1,u1,user,{Q}\n1,u1,assistant,{A}\n", [CHAT]),
    "a message and its response in a session": Shape("a.csv", f"session_id,message,response\n1,{Q},{A}\n1,{Q},{A}\n", [CHAT, CHAT]),
    "turns and a reply that is a message": Shape("a.jsonl", lines(chat(Q, response=MESSAGES[1])), [CHAT]),
    "a reply that repeats its prompt": Shape("a.jsonl", lines({"prompt": Q, "chosen": MESSAGES}), [CHAT], {"fields": {"context": "prompt", "continuation": "chosen"}}),
}  # fmt: skip

# Each with the words that its message must hold.
UNCLEAR = {
    "two lists": ("a.jsonl", lines({"chosen": MESSAGES, "rejected": chat(Q, A2)["messages"]}), "'chosen' 'rejected' fields.turns"),
    "messages and another list": ("a.jsonl", lines(chat(Q, A, translated=chat(Q2, A2)["messages"])), "'messages' 'translated' fields.turns"),
    "two texts": ("a.jsonl", lines({"turns": [{"role": "user", "text": Q, "content": Q2}]}), "'text' 'content' fields.text"),
    "two unknown texts": ("a.jsonl", lines({"turns": [{"role": "user", "en": Q, "de": Q2}]}), "'en' 'de' fields.text"),
    "two transcripts": ("a.jsonl", lines({"chosen": f"Human: {Q}\nAssistant: {A}", "rejected": f"Human: {Q}\nAssistant: {A2}"}), "'chosen' 'rejected' fields.text"),
    "two replies": ("a.jsonl", lines({"problem": Q, "solution": A, "answer": A2}), "'solution' 'answer' fields.continuation"),
    "two contexts": ("a.jsonl", lines({"context": A2, "question": Q, "answer": A}), "'context' 'question' fields.context"),
    "two sets of records": ("a.json", {"train": [chat(Q, A)], "valid": [chat(Q2, A2)]}, "'train' 'valid' fields.records"),
    "a pair and a transcript": ("a.jsonl", lines({"question": Q, "answer": A, "dialogue": f"User: {Q}\nBot: {A}"}), "'question' 'dialogue' layout"),
    "text and a possible speaker": ("a.jsonl", lines({"text": Q, "by": "Ana"}), "'by' fields.speaker layout"),
    "text and a possible reply": ("a.csv", f"text,follow_up\n{Q},{A}\n", "'follow_up' fields.continuation"),
    "a possible speaker in turns": ("a.jsonl", lines({"turns": [{"p": name, "text": Q} for name in ("Ana", "Bo", "Ana")]}), "'p' fields.speaker"),
    "rows without an id": ("a.csv", f"id,speaker,text\n1,Ana,{Q}\n2,Bo,{A}\n", "id, speaker, text fields.id []"),
    "JSON rows without an id": ("a.json", [{"speaker": "Ana", "text": Q}, {"speaker": "Bo", "text": A}], "speaker, text fields.id"),
    "speaker pairs a line": ("a.jsonl", lines(["user", Q], ["assistant", A]), "conversation"),
    "ChatGPT export": ("a.json", [{"title": "x", "current_node": "a", "mapping": {"a": {"parent": None}}}], "ChatGPT not read"),
    "two orders": ("a.csv", f"index,chat_id,timestamp,speaker,text\n0,7,20,Bo,{A}\n1,7,10,Ana,{Q}\n", "'index' 'timestamp' fields.order"),
    "a list as NumPy prints it": ("a.csv", f"dialog,act\n['{Q}' '{A}'],[1 2]\n", "dialog layout"),
    "unknown columns": ("a.csv", f"en,de\n{Q},{A}\n", "en, de fields.context"),
    "unknown fields": ("a.jsonl", lines({"x": 1, "y": {"z": 2}}), "x, y.z fields.turns"),
    "rows with a reply each": ("a.csv", f"session_id,user_id,message,response\n1,u1,{Q},{A}\n1,u1,{Q2},{A}\n", "'message' 'response' layout"),
    "a speaker in id": ("a.jsonl", lines({"dialog": [{"id": name, "text": Q} for name in ("a", "b", "b", "a")]}), "'id' fields.speaker"),
    "both sides in a turn": ("a.jsonl", lines({"dialogue": [{"system_transcript": Q, "transcript": A}]}), "'system_transcript' 'transcript' continuation"),
    "stories under data": ("a.json", {"data": [{"id": "1", "story": A}, {"id": "2", "story": A2}]}, "data fields.turns"),
    "records beside turns": ("a.json", {"asked": [{"query": Q2, "answer": A2}], "said": MESSAGES}, "'asked' fields.records fields.turns"),
    "numbered fields": ("a.json", {"kind": "x", "message_1": Q, "message_2": A}, "message_1 fields.context"),
    "multiple choice": ("a.jsonl", lines({"question": Q, "choices": [A, A2], "answer": 1}), "'answer' 'choices' fields.continuation"),
    "a passage and a question": ("a.jsonl", lines({"question": Q, "passage": A, "answer": True}), "'passage' 'question' fields.context"),
    "a label in sentences": ("a.jsonl", lines({"text": Q, "label": A}), "'label' fields.continuation"),
    "a speaker in metadata": ("a.jsonl", lines({"text": Q, "meta": {"speaker": "Ana"}}), "'meta' fields.speaker"),
    "notes in Markdown": ("notes.md", "# Notes\nThese are logs.\n", "Markdown path layout"),
    "a user id and a flag": ("a.csv", f"chat_id,user_id,is_bot,message\n1,u1,0,{Q}\n1,u1,1,{A}\n1,u1,0,{Q2}\n", "'is_bot' fields.speaker"),
    "turns and two replies": ("a.jsonl", lines({"context": MESSAGES[:1], "response1": A, "response2": A2}), "'response1' 'response2' fields.continuation"),
    "turns and a preference": ("a.jsonl", lines(chat(Q, chosen=MESSAGES[1], rejected=MESSAGES[1])), "'chosen' 'rejected' fields.continuation"),
    "records beside an example": ("a.json", {"data": [chat(Q, A)], "example": MESSAGES}, "'data' fields.records"),
    "a long delimiter": ("a.txt", f"L1 +++$+++ ANA +++$+++ {Q}\nL2 +++$+++ BO +++$+++ {A}\n", "'+++$+++' tabs"),
    "numbered subtitles": ("a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{Q}\n", "subtitle layout"),
    "a column twice": ("a.csv", f"question,answer,Answer\n{Q},{A},{A2}\n", "two 'answer'"),
}  # fmt: skip
