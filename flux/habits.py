"""What users of Keras, PyTorch and transformers write from habit, and how flux spells it."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

_MODES = (
    "A layer is in training inside a gradient, and in test mode elsewhere. To override that, call "
    "flux.testmode(model) or flux.trainmode(model); to ask, flux.is_training(layer)."
)
_FREEZING = "Call flux.freeze(layer) to stop training it, and flux.thaw(layer) to resume."

_TABLE = {
    # A leading dot marks an attribute of a model, and a final = a keyword. The rest are classes.
    "Sequential": "Write flux.Chain(a, b).",
    "Model Module": "Subclass flux.Layer, and define __call__.",
    "Input InputLayer": "Leave it out. A size of None follows from the data: flux.Dense(None, 32).",
    "Linear": "Write flux.Dense(inputs, outputs).",
    "Conv1D Conv2D Conv3D Conv1d Conv2d Conv3d": (
        "Write flux.Conv((3, 3), None, 32), whose kernel has a size for each spatial axis."
    ),
    "MaxPooling1D MaxPooling2D MaxPool2D MaxPool2d": "Write flux.MaxPool(2).",
    "GlobalAveragePooling1D GlobalAveragePooling2D": "Write flux.GlobalMeanPool().",
    "BatchNormalization LayerNormalization BatchNorm1d BatchNorm2d": (
        "Write flux.BatchNorm(None) or flux.LayerNorm(None)."
    ),
    "Flatten Activation ReLU Softmax Lambda Rescaling": (
        "Any function serves as a layer: flux.flatten, flux.relu, lambda x: x / 255."
    ),
    "Normalization Normalisation Standardize": "Write flux.Standardise().adapt(x).",
    "StringLookup IntegerLookup CategoryEncoding TextVectorization": (
        "Write flux.Lookup().adapt(x), with any text split into words."
    ),
    "image_dataset_from_directory ImageFolder": "Call flux.data.image_folder(path, size).",
    "SGD": "Plain SGD is flux.Descent(lr), and with momentum flux.Momentum(lr, rho).",
    "ModelCheckpoint": "Write flux.Checkpoint(path, monitor='val_loss').",
    "load_model": "A file holds no code. Make the model, and call flux.load(path, model).",
    ".fit": "Call flux.fit(model, x, y, loss, opt).",
    ".compile": "Pass the loss and the rule to flux.fit(model, x, y, loss, opt), which compiles.",
    ".evaluate": "Call flux.evaluate(model, x, y, loss).",
    ".predict": "Call flux.predict(model, x), or model(x).",
    ".forward .call": "Call model(x), and define __call__ in a layer of your own.",
    ".build": "Call flux.build(model, x).",
    ".summary .count_params": "Call flux.summary(model).",
    ".eval .train .training .is_training .inference .trainmode .testmode training=": _MODES,
    ".trainable .is_trainable .requires_grad .require_grad .requires_grad_ trainable=": _FREEZING,
    ".stop_gradient .freeze .frozen .is_frozen requires_grad=": _FREEZING,
    ".parameters .named_parameters .trainable_weights .trainable_variables": (
        "Call flux.params(model). An optimiser takes the model itself: flux.setup(rule, model)."
    ),
    ".state_dict .get_weights": "Call flux.state(model).",
    ".load_state_dict .set_weights": "Call flux.loadmodel(model, state).",
    ".save .save_weights .save_pretrained": "Call flux.save(path, model).",
    ".load_weights": "Call flux.load(path, model).",
    ".to .cuda .cpu device=": "Use model = flux.gpu(model), or flux.cpu(model).",
    ".half .float .double .bfloat16 dtype=": "Use model = flux.f16(model), or bf16, f32 or f64.",
    ".zero_grad": "There is nothing to clear: flux.gradient returns new gradients.",
    ".add .append": "A Chain is fixed. Make a longer one: flux.Chain(*model, layer).",
    ".modules .children": "Call flux.modules(model).",
    "activation= nonlinearity=": (
        "Pass a function as act=, or after the sizes: flux.Dense(None, 32, flux.relu)."
    ),
    "units= filters= kernel_size= in_features= out_features= in_channels= out_channels= "
    "input_size= hidden_size= input_shape= input_dim=": (
        "Sizes go by position, the input's first, which may be None: flux.Dense(None, 32), "
        "flux.Conv((3, 3), None, 32)."
    ),
    "factor=": "RandomRotation takes degrees, and RandomErasing a probability, by position.",
    "seed=": "Write rng=, or call flux.seed(n) first.",
    "use_bias=": "Write bias=.",
    "kernel_initializer=": "Write init=, or init_kernel= for a recurrent layer.",
    "strides=": "Write stride=.",
    "dilation_rate=": "Write dilation=.",
    "epsilon=": "Write eps=.",
    "num_heads=": "Write nheads=.",
    "pool_size= rate= filepath= log_dir=": "Pass it first, by position.",
    "kernel_regularizer=": "Add a penalty to the loss, or use flux.AdamW(weight_decay=...).",
    "use_causal_mask= is_causal=": "Write causal=True.",
    "attention_mask= attn_mask=": "Write mask=, which is true where a query may attend.",
    "mask= mask_zero= key_padding_mask=": (
        "Call the model with lengths=, or give fit the sequences as flux.Padded(x, lengths)."
    ),
    "initial_state=": "Pass the state as the second argument.",
    "num_layers=": "Put several layers in a flux.Chain.",
    "return_sequences=": (
        "Every step is returned. For the last, follow it by lambda y: y[:, -1]. The backward half "
        "of a Bidirectional ends at y[:, 0]."
    ),
    "batch_first=": "The batch is always first.",
    "bidirectional=": "Wrap the layer in flux.Bidirectional.",
    "validation_data=": "Write validation=(x, y).",
    "validation_split=": "Write validation=0.2, with the share to hold out.",
    "optimizer= optimiser=": "Write opt=.",
    "verbose=": "Only fit and train print anything, and they take progress=False.",
    "learning_rate= lr=": "Write lr=, which belongs to the rule: flux.Adam(lr=1e-3).",
    "clipnorm= clipvalue= global_clipnorm=": (
        "Put flux.ClipNorm, flux.ClipGrad or flux.ClipGlobalNorm first in a flux.OptimiserChain."
    ),
    "beta_1= beta_2=": "Write betas=(0.9, 0.999).",
    "params=": (
        "A rule holds only numbers, and meets the model later: opt = flux.setup(flux.Adam(1e-3), "
        "model), or flux.fit(model, x, y, loss, flux.Adam(1e-3))."
    ),
    "dynamic_axes= dynamic_shapes=": "Write dynamic=, as in {'x': {1: 'time'}}. The batch is free.",
    "input_names= output_names=": "A file's names are the model's parameters and its dict's keys.",
    "opset_version= opset=": "The file has opset 20, or the earliest that has all its operators.",
    "min_delta=": "Write min_dist=.",
    "restore_best_weights=": "Write restore_best=.",
    "save_best_only=": "Pass monitor='val_loss', which saves only the best.",
    ".from_pretrained": "Call flux.models.pretrained(name_or_folder).",
    ".generate": "Call flux.models.generate(model, tokens, max_new_tokens).",
    ".merge_and_unload": "Call flux.merge_lora(model).",
    "input_ids= token_type_ids=": "Call model(tokens, mask), with segments= for a pair of texts.",
    "pixel_values=": "Call model(images), with the channels as the last axis.",
    "labels=": "A model returns logits. Pass them and the labels to flux.logitcrossentropy.",
    "num_labels=": "Write classes=.",
    "torch_dtype=": "Write dtype=, with NumPy's dtype or 'bfloat16'.",
    "do_sample=": "A temperature above 0 draws the tokens, and one of 0 takes the likeliest.",
    "eos_token_id=": "Write stop=.",
    "pad_token_id=": "Pass the prompts without padding, or with mask=.",
    "r= lora_alpha= target_modules=": "Write flux.lora(model, rank, alpha, where).",
}
SPELLINGS = {habit: advice for habits, advice in _TABLE.items() for habit in habits.split()}

ATTRIBUTES = {habit[1:]: advice for habit, advice in SPELLINGS.items() if habit[0] == "."}

SWITCHES = {name for name, advice in ATTRIBUTES.items() if advice in (_MODES, _FREEZING)}
"""Attributes that other libraries obey when they are set, or that look as if this one would."""

_METHODS = {"__init__": "{}()", "__call__": "A call of {}"}


def unknown_keyword(callee: str, keywords: Iterable[str]) -> TypeError:
    name = next(iter(keywords))
    advice = SPELLINGS.get(f"{name}=", "")
    return TypeError(f"{callee} got an unexpected keyword argument {name!r}. {advice}".rstrip())


def knows_habits(f: F) -> F:
    """Have a call of ``f`` that does not fit its signature name the callee, and flux's spelling."""

    @functools.wraps(f)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return f(*args, **kwargs)
        except TypeError as error:
            callee, found, complaint = str(error).partition("() ")
            if not (found and callee == f.__qualname__):
                raise
            callee = f"{callee}()"
            if f.__name__ in _METHODS:  # perhaps of a base class that the user has never heard of
                callee = _METHODS[f.__name__].format(type(args[0]).__name__)
            keyword = re.match(r"got an unexpected keyword argument '(\w+)'", complaint)
            if keyword and f"{keyword[1]}=" in SPELLINGS:
                raise unknown_keyword(callee, keyword.groups()) from None
            if complaint == "got multiple values for argument 'lr'":  # Adam(params, lr=...)
                complaint += f". {SPELLINGS['params=']}"
            raise TypeError(f"{callee} {complaint}") from None

    return cast(F, checked)
