"""Tune a pretrained chat model with low-rank adapters, and save those alone, for chat.py.

Needs the zoo extra: pip install ".[zoo]"
"""

import calendar
import json
from pathlib import Path

import numpy as np
from common.chatting import chat_parser, load, with_adapters

import flux

PADDING, MOST_HELD_OUT = -1, 32

parser = chat_parser(__doc__)
parser.add_argument(
    "--data",
    type=Path,
    help='lines of JSON, each {"prompt": ..., "response": ...} or {"messages": [...]}',
)
parser.add_count("--epochs", 1)
parser.add_count("--batch-size", 4)
parser.add_argument("--rate", type=float, default=1e-3, help="the highest learning rate")
parser.add_out("adapters.h5", "where to save the adapters")
args = parser.parse_args()
rng = np.random.default_rng(args.seed)


def dates():
    """With no data, it learns to answer a date with its digits, though nothing asks for that."""
    print("Using dates that are made up here. --data reads your own examples.")
    for day in (np.datetime64("1900-01-01") + rng.choice(45_000, 320, replace=False)).tolist():
        written = f"{day.day} {calendar.month_name[day.month]} {day.year}"
        yield json.dumps({"prompt": written, "response": day.isoformat()})


def example_from(line):
    record = json.loads(line)
    messages = record.get("messages") or [
        {"role": "user", "content": record["prompt"]},
        {"role": "assistant", "content": record["response"]},
    ]
    prompt, reply = chat.example(messages)
    if len(prompt + reply) > model.context:
        raise ValueError(f"it is longer than the model's context of {model.context} tokens")
    return prompt, reply


def collate(examples):
    """Pad on the right, which no real token sees. Only the replies are to be predicted."""
    longest = max(len(prompt + reply) for prompt, reply in examples)
    tokens = np.zeros((len(examples), longest), np.int32)
    targets = np.full_like(tokens, PADDING)
    for row, (prompt, reply) in enumerate(examples):
        end = len(prompt + reply)
        tokens[row, :end], targets[row, len(prompt) : end] = prompt + reply, reply
    return tokens[:, :-1], targets[:, 1:]


def batches(examples):
    starts = range(0, len(examples), args.batch_size)
    return [collate(examples[start : start + args.batch_size]) for start in starts]


def loss(model, tokens, targets):
    return flux.logitcrossentropy(model(tokens), targets, ignore_index=PADDING)


def held_out_loss(model):
    compiled = flux.compile(loss)
    losses = [float(compiled(model, *batch)) for batch in batches(held_out)]
    counts = [np.sum(targets != PADDING) for _, targets in batches(held_out)]
    return np.average(losses, weights=counts)


try:
    lines = args.data.read_text(encoding="utf-8-sig").split("\n") if args.data else dates()
except (OSError, UnicodeError) as error:
    parser.error(f"--data needs a UTF-8 file with JSON on each line. {error}")
flux.seed(args.seed)
model, chat = load(args)
examples = []
for number, line in enumerate(lines, 1):
    try:
        examples += [example_from(line)] if line.strip() else []
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        parser.error(f"Line {number} of {args.data} is not an example ({error!r}). See --help.")
if len(examples) < 2:
    parser.error("--data needs at least two examples, as some are held out.")
rng.shuffle(examples)
kept = np.clip(len(examples) // 10, 1, MOST_HELD_OUT)
held_out, training = examples[:kept], examples[kept:]

model = with_adapters(model, args)
print(f"Tuning {sum(p.size for p in flux.params(model)):,} numbers on {len(training)} examples.")
print(f"before: held-out loss {held_out_loss(model):.4f}", flush=True)
steps = args.epochs * len(batches(training))
rule = flux.Adam(flux.OneCycle(steps, args.rate, percent_start=0.1))
opt = flux.setup(flux.OptimiserChain(flux.ClipGlobalNorm(1), rule), model)
for epoch in range(1, args.epochs + 1):
    rng.shuffle(training)
    (mean,) = flux.train(loss, model, batches(training), opt)["loss"]
    flux.save(args.out, flux.adapters(model))
    print(f"epoch {epoch}: loss {mean:.4f}", flush=True)

prompts, replies = zip(*held_out, strict=True)
room = min(max(map(len, replies)), model.context - max(map(len, prompts)), 64)
written = flux.models.generate(model, prompts, room, stop=chat.stop)
wanted, found = (
    [chat.tokenizer.decode(tokens).strip() for tokens in texts] for texts in (replies, written)
)
print(f"For {wanted[0]!r} it writes {found[0]!r}.")
print(f"{sum(a == b for a, b in zip(wanted, found, strict=True))} of {kept} replies are exact.")
print(f"held-out loss: {held_out_loss(model):.4f}")
