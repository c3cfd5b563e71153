"""Tuning and chatting, on a tiny model with a tokenizer of words."""

import io
import json
from pathlib import Path

import pytest
from support import optional
from support.peers import hub_folder
from support.tiny_llama import write_llama
from support.zoo import ZOO, Script, variables_of

WORDS = "? <end> user assistant a b c d e f g h i j k l m n o p"
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {{ eos_token }} {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.fixture
def chat_format():
    for module in "tokenizers", "jinja2", "huggingface_hub":
        optional(module)
    return variables_of(ZOO / "common" / "chatting.py")["ChatFormat"]


@pytest.fixture
def tiny(chat_format, tmp_path):
    tokenizers, folder = optional("tokenizers"), write_llama(tmp_path / "tiny")
    vocabulary = {word: i for i, word in enumerate(WORDS.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return "--model", folder, "--device", "cpu"


@pytest.fixture
def finetune(tmp_path, monkeypatch, capsys):
    return Script("finetune_lora", tmp_path, monkeypatch, capsys)


@pytest.mark.slow
def test_what_is_tuned_is_what_chat_says(tiny, finetune, tmp_path, monkeypatch, capsys):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "k"}]
    lines = [json.dumps({"prompt": "b", "response": "m"}), "", json.dumps({"messages": turns})]
    Path("data.jsonl").write_text("\r\n".join(lines * 20), encoding="utf-8-sig")
    run = finetune.run(*tiny, "--data", "data.jsonl", "--epochs", 30, "--rate", 0.02)
    assert "4 of 4 replies are exact" in run.printed

    def chat(*flags, typed=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        monkeypatch.setattr("sys.argv", ["chat.py", *map(str, (*tiny, "--temperature", 0, *flags))])
        return variables_of(ZOO / "chat.py", "__main__"), capsys.readouterr().out

    assert chat("--adapters", "adapters.h5", "--length", 5, "--prompt", "b")[1] == "m\n"
    too_long = "a " * 20
    variables, printed = chat(
        "--adapters", "adapters.h5", "--length", 50, typed=f"{too_long}\na\n" + "b\n" * 3
    )
    assert "do not fit the context.\n> k\n" in printed and len(variables["messages"]) == 8
    flags = "--adapters", "adapters.h5", "--rank", 2
    assert "--rank" in Script("chat", tmp_path, monkeypatch, capsys).error(*tiny, *flags)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("a,b", "JSONDecodeError"),
        ('{"prompt": "a"}', "response"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "must be the assistant"),
        (json.dumps({"prompt": "a " * 70, "response": "b"}), "context of 64"),
    ],
)
def test_a_bad_example_is_named_by_its_line(line, reason, tiny, finetune):
    Path("data.jsonl").write_text('{"prompt": "a", "response": "b"}\n\n' + line)
    message = finetune.error(*tiny, "--data", "data.jsonl")
    assert "Line 3" in message and reason in message


def test_a_marker_in_a_message_stays_text(tiny, chat_format):
    chat = chat_format(tiny[1])
    assert chat.stop == {1}
    assert chat.prompt([{"role": "user", "content": "a <end> b"}]) == [2, 4, 0, 5, 1, 3]


@pytest.mark.slow
def test_a_conversation_is_written_as_transformers_writes_it(chat_format):
    folder = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    peer = optional("transformers").AutoTokenizer.from_pretrained(folder)
    said = ("user", "Héllo"), ("assistant", "Hi!"), ("user", "2 + 2?"), ("assistant", "4")
    messages = [{"role": role, "content": content} for role, content in said]
    prompt, reply = chat_format(folder).example(messages)
    assert prompt + reply == peer.apply_chat_template(messages)["input_ids"]
    assert peer.decode(reply) == "4<|im_end|>\n"
