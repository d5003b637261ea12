"""The built-in methods: where each lives, and its fields under `config.method`."""

import dataclasses

from cljax.config.schema import Field, positive, share, switch, text, weight, whole
from cljax.errors import unknown


@dataclasses.dataclass(frozen=True)
class Entry:
    summary: str
    target: str
    fields: dict[str, Field] = dataclasses.field(default_factory=dict)
    # The methods whose fields this one also offers, because it can wrap them.
    bases: tuple[str, ...] = ()


_REPLAY = {"buffer_size": whole(200, most=10_000_000), "replay_batch_size": whole(32, most=65_536)}

METHODS: dict[str, Entry] = {
    "sgd": Entry("plain training, task after task: the lower bound", "cljax.methods.sgd:sgd"),
    "joint": Entry("all tasks at once: the upper bound", "cljax.methods.sgd:joint"),
    "er": Entry("experience replay from a reservoir", "cljax.methods.er:er", _REPLAY),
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
    "tarc": Entry(
        "contrastive and rotation stages over a base method",
        "cljax.methods.tarc:tarc",
        {
            "base": text("er"),
            "alpha": weight(1.0),
            "beta": weight(1.0),
            "gamma": share(0.9),
            "contrastive": switch(True),
            "rotation": switch(True),
            "temperature": positive(0.07),
            "contrastive_learning_rate": positive(3e-4),
        },
        bases=("er", "oewc", "si"),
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
