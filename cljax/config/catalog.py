"""The built-in methods: where each lives, and its fields under `config.method`."""

import dataclasses

from cljax.config.schema import (
    Field,
    choice,
    fraction,
    positive,
    rates,
    share,
    switch,
    text,
    weight,
    whole,
)
from cljax.errors import unknown


@dataclasses.dataclass(frozen=True)
class Entry:
    summary: str
    target: str
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    # The methods whose fields this one also offers, because it can wrap them.
    bases: tuple[str, ...] = ()


_REPLAY = {"buffer_size": whole(200, most=10_000_000), "replay_batch_size": whole(32, most=65_536)}
_BUFFER_UPDATE = {"buffer_update": choice("step", "task_end")}
_CLASSIFIER = {"classifier_epochs": positive(2.0), "classifier_learning_rate": positive(0.03)}
_AUXILIARY = choice("rotation", "jigsaw", "simclr", "supcon", "none")

METHODS: dict[str, Entry] = {
    "sgd": Entry("plain training, task after task: the lower bound", "cljax.methods.sgd:sgd"),
    "joint": Entry("all tasks at once: the upper bound", "cljax.methods.sgd:joint"),
    "er": Entry(
        "experience replay from a reservoir", "cljax.methods.er:er", _REPLAY | _BUFFER_UPDATE
    ),
    "der": Entry(
        "dark experience replay: replays stored logits",
        "cljax.methods.der:der",
        _REPLAY | {"logit_weight": weight(1.0)},
    ),
    "derpp": Entry(
        "DER++: replays stored logits and labels",
        "cljax.methods.der:derpp",
        _REPLAY | {"logit_weight": weight(1.0), "label_weight": weight(0.5)},
    ),
    "er_ace": Entry(
        "replay with an asymmetric cross-entropy", "cljax.methods.er_ace:er_ace", _REPLAY
    ),
    "agem": Entry(
        "A-GEM: never steps against a replay batch's gradient", "cljax.methods.agem:agem", _REPLAY
    ),
    "icarl": Entry(
        "herded exemplars, distillation and the nearest class mean",
        "cljax.methods.icarl:icarl",
        _REPLAY | {"candidates": whole(2000, most=1_000_000)},
    ),
    "co2l": Entry(
        "contrastive features with relation distillation, then a linear classifier",
        "cljax.methods.co2l:co2l",
        _REPLAY
        | _CLASSIFIER
        | {
            "temperature": positive(0.5),
            "student_temperature": positive(0.2),
            "teacher_temperature": positive(0.01),
            "distillation_weight": weight(1.0),
            "least_area": share(0.2),
        },
    ),
    "rrr": Entry(
        "replay that also keeps each stored image's Grad-CAM map",
        "cljax.methods.rrr:rrr",
        _REPLAY | _BUFFER_UPDATE | {"saliency_weight": weight(1.0)},
    ),
    "ewc": Entry(
        "elastic weight consolidation", "cljax.methods.ewc:ewc", {"ewc_lambda": weight(0.7)}
    ),
    "oewc": Entry(
        "online elastic weight consolidation",
        "cljax.methods.oewc:oewc",
        {"ewc_lambda": weight(0.7), "ewc_decay": share(1.0)},
    ),
    "si": Entry(
        "synaptic intelligence",
        "cljax.methods.si:si",
        {"si_c": weight(1.0), "si_xi": positive(1.0)},
    ),
    "lwf": Entry(
        "learning without forgetting: distils the last task's network",
        "cljax.methods.lwf:lwf",
        {"distillation_weight": weight(1.0), "distillation_temperature": positive(2.0)},
    ),
    "pass": Entry(
        "noisy class prototypes, turned classes and feature distillation",
        "cljax.methods.pass_:pass_",
        {
            "temperature": positive(0.1),
            "prototype_weight": weight(10.0),
            "distillation_weight": weight(10.0),
        },
    ),
    "fetril": Entry(
        "a frozen backbone, with old classes' features translated from new ones",
        "cljax.methods.fetril:fetril",
        _CLASSIFIER,
    ),
    "simclr": Entry(
        "pretraining without labels on all tasks, for model.init_from",
        "cljax.methods.simclr:simclr",
        _CLASSIFIER | {"temperature": positive(0.5)},
    ),
    "tarc": Entry(
        "contrastive and rotation stages over a base method",
        "cljax.methods.tarc:tarc",
        {
            "base": text("er"),
            "alpha": weight(1.0),
            "beta": weight(1.0),
            "gamma": share(0.9),
            "contrastive": choice("supcon", "simclr", "none"),
            "auxiliary": _AUXILIARY,
            "temperature": positive(0.07),
            "contrastive_learning_rate": positive(3e-4),
        },
        bases=("er", "oewc", "si", "derpp", "er_ace", "rrr"),
    ),
    "tarc_plus": Entry(
        "TARC's second stage, with predictions averaged over turns and over time",
        "cljax.methods.tarc_plus:tarc_plus",
        {
            "base": text("er"),
            "beta": weight(1.0),
            "gamma": share(0.9),
            "contrastive": choice("none", "supcon", "simclr"),
            "auxiliary": _AUXILIARY,
            "average_turns": switch(True),
            "average_weights": switch(True),
            "average_power": weight(4.0),
        },
        bases=("er", "derpp", "er_ace"),
    ),
    "owm": Entry(
        "orthogonal weight modification",
        "cljax.methods.owm:owm",
        {
            "momentum": fraction(0.9),
            "restart_momentum": switch(True),
            "clip_norm": positive(10.0),
            "clip_first": switch(False),
            "conv_alpha_decay": positive(1e-5),
            "dense_alpha": rates(1.0),
            "dense_alpha_decay": rates(1e-4, 0.01, 0.1),
            "smoothing": switch(False),
            "sigma": positive(1.0),
            "sigma_ratio": positive(0.9),
            "smoothing_epochs": whole(10),
        },
    ),
    "s2c2il": Entry(
        "a pretext on stochastic labels, then OWM with a smoothing curriculum",
        "cljax.methods.s2c2il:s2c2il",
        {
            "base": text("owm"),
            "pretext": choice("sla", "rotation", "colourisation", "none"),
            "pretext_heads": whole(3, most=64),
            "pretext_classes": whole(2, least=2, most=10_000),
            "pretext_epochs": positive(50.0),
            "pretext_learning_rate": positive(1e-3),
            "pretext_weight_decay": weight(1e-5),
            "weight_sharing": switch(True),
            "penalty": choice("code", "paper"),
            "penalty_a": weight(10.0),
            "penalty_b": weight(18.0),
        },
        bases=("owm",),
    ),
    "analytic": Entry(
        "a closed-form head on patch features or on a pretrained backbone",
        "cljax.methods.analytic:analytic",
        {
            "ridges": rates(0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0),
            "held_out_per_class": whole(25, most=1000),
            "filters": whole(256, most=1024),
            "patch_size": whole(4, least=2, most=16),
            "threshold": weight(0.5),
            "whitening_floor": positive(0.1),
            "mirror": switch(False),
        },
    ),
}


def is_users_own(name: str) -> bool:
    """Whether a method's name has the form `file.py:function` or `module:function`."""
    return ":" in name


def method_fields(name: str) -> dict[str, Field]:
    """Returns a method's fields, and those of the methods that it can wrap, by full path."""
    if is_users_own(name):
        return {}
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    fields = {f"method.{key}": field for key, field in METHODS[name].fields.items()}
    for base in METHODS[name].bases:
        fields |= method_fields(base)
    return fields
