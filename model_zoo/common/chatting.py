"""A pretrained chat model's flags, and its way of writing a conversation as tokens."""

import json
from pathlib import Path

from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import flux
from common.flags import Parser

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat_parser(description):
    parser = Parser(description)
    parser.add_argument("--model", default=SMOL, help="a name on the hub, or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_count("--rank", 8, "of the adapters")
    return parser


def load(args):
    """Return the model, on its device, and its chat format."""
    try:
        chat = ChatFormat(args.model)
        model = flux.models.pretrained(args.model, args.dtype)
    except (OSError, ValueError) as error:
        args.error(str(error))
    return flux.gpu(model, args.device) if args.device != "cpu" else model, chat


def with_adapters(model, args):
    return flux.lora(model, args.rank, alpha=2 * args.rank, where="attention")


class ChatFormat:
    """The ``tokenizer``, the template of a conversation, and the tokens that ``stop`` a reply."""

    def __init__(self, name):
        folder = Path(name).expanduser()
        if not folder.exists():
            files = ["tokenizer*.json", "generation_config.json", "chat_template.jinja"]
            folder = Path(snapshot_download(name, allow_patterns=files))

        def read(file, default=None):
            path = folder / file
            return default if default and not path.exists() else path.read_text(encoding="utf-8")

        self.tokenizer = Tokenizer.from_str(read("tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        config = json.loads(read("tokenizer_config.json"))
        self.special = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        if not (config.get("chat_template") or (folder / "chat_template.jinja").exists()):
            raise ValueError(f"{name} has no chat template. Choose a model that is tuned to chat.")
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = sandbox.from_string(
            read("chat_template.jinja", config.get("chat_template"))
        )
        ends = json.loads(read("generation_config.json", "{}")).get("eos_token_id")
        ends = ends if isinstance(ends, list) else [ends]
        self.stop = {*ends, self.tokenizer.token_to_id(self.special.get("eos_token", ""))} - {None}

    def prompt(self, messages):
        """Return the tokens of a conversation, up to where the model's reply begins."""
        return self._encoded(self._text(messages, asks_for_reply=True))

    def example(self, messages):
        """Return the tokens of a prompt, and those of the last message, which replies to it."""
        prompt, whole = self._text(messages[:-1], True), self._text(messages, False)
        if not whole.startswith(prompt):
            raise ValueError("its last message must be the assistant's")
        return self._encoded(prompt), self._encoded(whole.removeprefix(prompt))

    def _text(self, messages, asks_for_reply):
        def refuse(reason):
            raise ValueError(reason)

        # Else a marker such as "<|im_end|>" in a message would end that message.
        messages = [each | {"content": self._inert(each["content"])} for each in messages]
        try:
            return self.template.render(
                messages=messages,
                add_generation_prompt=asks_for_reply,
                raise_exception=refuse,
                **self.special,
            )
        except TemplateError as error:
            raise ValueError(f"the model's chat template failed: {error}") from None

    def _inert(self, text):
        for token in self.tokenizer.get_added_tokens_decoder().values():
            if token.special:
                marker = token.content
                text = text.replace(marker, f"{marker[0]}\N{ZERO WIDTH SPACE}{marker[1:]}")
        return text

    def _encoded(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids
