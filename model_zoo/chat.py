"""Chat with a pretrained language model. An empty line or Ctrl-D ends the conversation.

Needs the zoo extra: pip install ".[zoo]"
"""

import sys
from contextlib import suppress
from pathlib import Path

from common.chatting import chat_parser, load, with_adapters
from tokenizers.decoders import DecodeStream

import flux

parser = chat_parser(__doc__)
parser.add_argument("--prompt", help="answer this one message, and end")
parser.add_argument("--adapters", type=Path, help="a file that finetune_lora.py has saved")
parser.add_argument("--temperature", type=float, default=0.2, help="0 for the likeliest tokens")
parser.add_count("--length", 256, "the most tokens in a reply")
args = parser.parse_args()
if not args.temperature >= 0:
    parser.error("--temperature must be at least 0.")

flux.seed(args.seed)
model, chat = load(args)
if args.adapters:
    model = with_adapters(model, args)
    try:
        flux.load(args.adapters, model)
    except (OSError, ValueError) as error:
        parser.error(f"{error}\n--adapters needs the --model and --rank that they were tuned with.")
    model = flux.merge_lora(model)


def reply_to(messages):
    """Print the reply as it is written, and return it. Turns that no longer fit are forgotten."""
    while len(prompt := chat.prompt(messages)) + args.length > model.context:
        if len(messages) == 1:
            raise ValueError(f"That and a reply of --length {args.length} do not fit the context.")
        messages = messages[2:]
    tokens = flux.models.generate(
        model, prompt, args.length, args.temperature, top_p=0.9, stop=chat.stop, stream=True
    )
    decoder, reply = DecodeStream(skip_special_tokens=True), ""
    for token in tokens:
        text = decoder.step(chat.tokenizer, token) or ""  # a character may take several tokens
        print(text, end="", flush=True)
        reply += text
    print()
    return reply


sys.stdout.reconfigure(errors="replace")  # the terminal may lack some of the characters
messages = []
with suppress(EOFError, KeyboardInterrupt):
    for said in [args.prompt] if args.prompt else iter(lambda: input("> "), ""):
        asked = [*messages, {"role": "user", "content": said}]
        try:
            messages = [*asked, {"role": "assistant", "content": reply_to(asked)}]
        except ValueError as error:
            (parser.error if args.prompt else print)(str(error))
