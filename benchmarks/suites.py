"""Every workload, in the suites that are run and reported together."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from models import Conv
from networks import Network, conv_stack, gpt, lenet, lstm, mlp, ode, resnet18, vgg
from problems import (
    Adaptive,
    Decode,
    Graphs,
    Laplacian,
    Ragged,
    RaggedLSTM,
    ScalarLoops,
    Table,
    Trees,
    Wave,
    gauss_seidel,
    lu,
)
from published import Classifying, Encoding, Prompt, Token, Tuning
from workloads import Pretrained, Research, Workload

FLUX = ("flux", "flux-eager")
PEERS = ("torch", "torch-compile", "jax")

# Adam's first steps magnify vgg's rounding: PyTorch's float32 losses stray by 9e-4 from its own
# float64 ones, which flux matches to 1e-14.
Normed = partial(Workload, tolerance=5e-3)
# torch.compile would unroll all 120 calls of the network.
Looped = partial(Workload, without=("torch-compile",))


@dataclass(frozen=True)
class Suite:
    title: str
    workloads: dict[str, Workload | Research]
    contenders: tuple[str, ...]
    rivals: tuple[str, ...] = PEERS  # the subject's time is divided by the fastest of these
    mean_target: float | None = None  # for the geometric mean of those ratios
    step_target: float | None = None  # for each workload that has none of its own
    subject: str = "flux"


MAIN = Suite(
    "Training steps",
    {
        "mlp": Workload(*mlp(), step_target=0.5, gpu_target=0.5, eager_target=1.2, cold_target=1.5),
        "mlp_full": Workload(*mlp(60_000), step_target=0.75),
        "mlp_wide": Workload(*mlp(256, (1024, 1024)), step_target=0.95),
        "lenet": Workload(*lenet(), step_target=0.4, gpu_target=0.5),
        "vgg": Normed(*vgg(), step_target=0.8),
        "lstm": Workload(*lstm(), step_target=0.75),
        "gpt": Workload(*gpt(), step_target=0.7),
        "ode": Looped(*ode(), step_target=1.0, gpu_target=0.5, eager_target=1.0),
    },
    (*FLUX, "torch", "torch-nchw", "torch-compile", "jax"),
    mean_target=0.68,
)

SIZES = Suite(
    "Other sizes",
    {
        "mlp_b100_w37": Workload(*mlp(100, (37,))),
        "mlp_b7_w200": Workload(*mlp(7, (200, 100))),
        "mlp_b100_w999": Workload(*mlp(100, (999, 500))),
        "mlp_b40000_w50": Workload(*mlp(40_000, (50,))),
        "lenet_b7": Workload(*lenet(7)),
        "lenet_b100_w37": Workload(*lenet(100, (11, 37), (200, 100))),
        "vgg_b7_w37": Normed(*vgg(7, (37, 100))),
        "vgg_stride2": Normed(*vgg(20, (100, 200), stride=2)),
        "lstm_b100_w37": Workload(*lstm(100, 37)),
        "lstm_b7_w200": Workload(*lstm(7, 200, steps=37)),
        "gpt_b7_w200": Workload(*gpt(7, 200, tokens=100)),
        "gpt_b100_w100": Workload(*gpt(100, 100, tokens=37)),
        "ode_b100_w37": Looped(*ode(100, 37)),
        "ode_scan": Looped(*ode(scan=True), step_target=0.4),
    },
    (*FLUX, *PEERS),
    mean_target=0.72,
    step_target=1.0,
)

LOOP = Suite(
    "A step of one's own, under `flux.compile`",
    {f"{each.__name__}_loop": Workload(*each(), step_target=1.2) for each in (mlp, lstm, ode)},
    ("flux-loop", *FLUX),
    rivals=("flux",),
    subject="flux-loop",
)

RESNET = Suite(
    "ResNet-18, forward",
    {f"resnet_b{n}": Workload(*resnet18(n), "predict", step_target=1.0) for n in (1, 16)},
    (*FLUX, "torch", "torch-compile"),
    rivals=("torch",),
)

CONVOLUTIONS = Suite(
    "Kinds of convolution, forward and backward",
    {
        name: Workload(layer, (32, side, side, layer.inputs), "pull_back")
        for name, (layer, side) in {
            "conv_3x3": (Conv(3, 64, 64, padding=1), 28),
            "conv_few_channels": (Conv(3, 3, 8, padding=1), 64),
            "conv_stride2": (Conv(3, 64, 128, stride=2, padding=1), 28),
            "conv_1x1": (Conv(1, 128, 256), 28),
            "conv_depthwise": (Conv(3, 128, 128, padding=1, groups=128), 28),
            "conv_transposed": (Conv(4, 128, 64, stride=2, padding=1, transposed=True), 14),
        }.items()
    },
    (*FLUX, "torch"),
    rivals=("torch",),
)

EXAMPLES = Suite(
    "A value and a gradient for each of a million examples",
    {"dihedral": Workload(None, (1_000_000, 4, 3), "dihedral", step_target=1.0, tolerance=1e-9)},
    (*FLUX, "jax"),
    rivals=("jax",),
)

# Only PyTorch has sparse gradients, and only eagerly.
Sparse = partial(Research, step_target=0.5, without=("torch-compile", "jax", "numpy"))
Trained = partial(Research, without=("numpy",))
Scalar = partial(Research, step_target=12, tolerance=1e-9, without=PEERS)

RESEARCH = Suite(
    "Research code",
    {
        "ragged": Trained(Ragged(), runs=2, whole_target=1.0, step_target=0.75),
        "ragged_lstm": Trained(RaggedLSTM(), runs=2, whole_target=1.0, step_target=0.8),
        "graphs": Trained(Graphs(), runs=2, whole_target=1.0, step_target=0.6),
        # The peers' compilers would compile each tree anew.
        "trees": Research(Trees(), runs=2, without=("torch-compile", "jax", "numpy")),
        "adaptive": Trained(Adaptive(), runs=2, whole_target=0.7),
        "decode_growing": Trained(Decode(in_place=False), runs=4, step_target=0.6),
        "decode_in_place": Trained(Decode(in_place=True), runs=4, step_target=0.6),
        "table_descent": Sparse(Table("descent")),
        "table_adam": Sparse(Table("adam")),
        "pde": Trained(Wave(scan=False), step_target=2.0),
        "pde_scan": Trained(Wave(scan=True), step_target=0.6),
        "laplacian": Trained(Laplacian(), step_target=0.3),
        "scalar_loops_lu": Scalar(ScalarLoops(lu)),
        "scalar_loops_sweep": Scalar(ScalarLoops(gauss_seidel)),
    },
    (*FLUX, *PEERS, "numpy"),
    rivals=(*PEERS, "numpy"),
)

TRANSFORMERS = "transformers", "transformers-bf16"
FIRST_TOKEN_TARGET = 2.0  # seconds from starting Python, with warm caches


def generating(problem: Prompt, target: float) -> Pretrained:
    without = ("onnxruntime",) + ("transformers-bf16",) * (problem.dtype == "float32")
    memory = 1.25 * problem.weight_bytes + 150e6
    return Pretrained(problem, step_target=target, memory_target=memory, without=without)


Exported = partial(Pretrained, step_target=1.0, without=TRANSFORMERS)

PRETRAINED = Suite(
    "Pretrained models",
    {
        "token": generating(Token(), 0.5),
        "token_bf16": generating(Token(dtype="bfloat16"), 0.3),
        "prompt": generating(Prompt(), 0.8),
        # Adam's first steps magnify the rounding of gradients that are nearly zero.
        "lora": Pretrained(
            Tuning(), step_target=0.8, tolerance=1e-3, without=("transformers-bf16", "onnxruntime")
        ),
        "minilm_b1": Exported(Encoding(sentences=1)),
        "minilm_b8": Exported(Encoding(sentences=8)),
        "resnet50_b1": Exported(Classifying()),
    },
    (*FLUX, *TRANSFORMERS, "onnxruntime"),
    rivals=(*TRANSFORMERS, "onnxruntime"),
)

GROWTH, GROWTH_TARGET = 10, 12


def grown(network: Callable[..., Network], setting: str, size: int) -> tuple[Network, Network]:
    return network(**{setting: size}), network(**{setting: GROWTH * size})


PAIRS = {
    "mlp_batch": grown(mlp, "batch", 6000),
    "lenet_batch": grown(lenet, "batch", 128),
    "vgg_batch": grown(vgg, "batch", 32),
    "lstm_batch": grown(lstm, "batch", 50),
    "gpt_batch": grown(gpt, "batch", 32),
    "lstm_length": grown(lstm, "steps", 50),
    "ode_length": grown(ode, "steps", 30),
    "conv_depth": grown(conv_stack, "depth", 2),
    "lstm_depth": grown(lstm, "depth", 2),
    "gpt_depth": grown(gpt, "depth", 2),
}

SCALING = Suite(
    "Ten times the size",
    {name: Workload(*small) for name, (small, _) in PAIRS.items()},
    FLUX,
)

SUITES = {
    "main": MAIN,
    "sizes": SIZES,
    "loop": LOOP,
    "resnet": RESNET,
    "convolutions": CONVOLUTIONS,
    "scaling": SCALING,
    "examples": EXAMPLES,
    "research": RESEARCH,
    "pretrained": PRETRAINED,
}


def larger(name: str) -> str:
    return f"{name}_x{GROWTH}"


WORKLOADS = {name: each for suite in SUITES.values() for name, each in suite.workloads.items()}
WORKLOADS |= {larger(name): Workload(*large) for name, (_, large) in PAIRS.items()}
