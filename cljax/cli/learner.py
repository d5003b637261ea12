"""`cljax learn`, `cljax predict` and `cljax evaluate`."""

import argparse
import io
import logging
import sys
from typing import Any

from cljax.api import learn, load
from cljax.errors import CljaxError, UserError
from cljax.io.storage import absolute, write_bytes
from cljax.reporting.predictions import write_predictions
from cljax.reporting.tables import some_of, table

_DATA_HELP = "a folder with a folder for each class, a CSV of paths and labels, .npz or Parquet"
_READ_OPTIONS = {
    "classes": ("LEVEL", "which folder names the class: top, leaf, or the whole path"),
    "path_column": ("COLUMN", "a table's column of images, by name or by number from 1"),
    "label_column": ("COLUMN", "a table's column of labels, by name or by number from 1"),
    "class_names": ("FILE", "names for labels that are numbers, one a line"),
    "encoding": ("NAME", "of text files and folder names that are not Unicode, such as mac_roman"),
}

logger = logging.getLogger(__name__)


def add_commands(commands: Any) -> None:
    def add(name: str, summary: str, command: Any) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.add_argument("model_dir", metavar="MODEL_DIR", help="a model's folder, or a run's")
        parser.add_argument(
            "--skip-unreadable", action="store_true", help="name unreadable images and go on"
        )
        parser.add_argument(
            "--value-range",
            nargs=2,
            type=float,
            default=(),
            metavar=("LOW", "HIGH"),
            help="black and white in images of more than 8 bits (default: the model's)",
        )
        for option, (metavar, text) in () if name == "predict" else _READ_OPTIONS.items():
            parser.add_argument(f"--{option.replace('_', '-')}", metavar=metavar, help=text)
        parser.set_defaults(command=command)
        return parser

    parser = add("learn", "create a model from images, or teach it more", _learn)
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument(
        "--config",
        metavar="METHOD",
        help="for a new model: a method or a config file (default: analytic, on a pretrained "
        "ResNet-50). Set fields with --config.FIELD=VALUE",
    )
    parser.add_argument("--again", action="store_true", help="also learn images learned before")

    parser = add("predict", "write path,label,confidence for images as CSV", _predict)
    parser.add_argument("paths", metavar="PATH", nargs="+", help="image files, or folders of them")
    parser.add_argument(
        "--top-k", "--top", "-k", type=int, default=1, metavar="K", help="rows for each image"
    )
    parser.add_argument("--raw", action="store_true", help="do not guard cells against formulas")

    parser = add("evaluate", "show accuracy by class and by learn call", _evaluate)
    parser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    parser.add_argument(
        "--picture", help="the confusion picture (default: MODEL_DIR/confusion.png)"
    )


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = ("skip_unreadable", "value_range", *_READ_OPTIONS)
    return {name: value for name in names if (value := getattr(arguments, name, None))}


def _learn(arguments: argparse.Namespace) -> None:
    model = learn(
        arguments.model_dir,
        arguments.data,
        arguments.config,
        overrides=arguments.overrides,
        again=arguments.again,
        **_options(arguments),
    )
    call = model.calls[-1]
    rows = [
        [f"Learn call {len(model.calls)}:", f"{call.images} images of {some_of(call.classes, 8)}"],
        ["Classes known:", str(len(model.class_names))],
        ["Model folder:", arguments.model_dir],
    ]
    print(table(rows, text_columns=2))


def _predict(arguments: argparse.Namespace) -> None:
    predictions = load(arguments.model_dir).predict(
        arguments.paths, arguments.top_k, **_options(arguments)
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    write_predictions(predictions, sys.stdout, arguments.raw)


def _evaluate(arguments: argparse.Namespace) -> None:
    from cljax.data.readers import clean_label
    from cljax.experiment.plots import heatmap_png  # Matplotlib is slow to import

    model = load(arguments.model_dir)
    result = model.evaluate(arguments.data, **_options(arguments))

    def cells(score: Any) -> list[str]:
        return [str(score.images), "-" if score.accuracy is None else f"{score.accuracy:.2f}"]

    by_class = [[name, *cells(score)] for name, score in result.by_class.items()]
    by_call = [
        [str(number), some_of(call.classes), *cells(score)]
        for number, (call, score) in enumerate(zip(model.calls, result.by_call, strict=True), 1)
    ]
    print(f"Accuracy: {result.accuracy:.2f}% of {result.images} images")
    print(table([["Scored:", result.scored]], 2), end="\n\n")
    print(table([["Class", "Images", "Accuracy"], *by_class]), end="\n\n")
    print(table([["Learn call", "Classes", "Images", "Accuracy"], *by_call], 2), end="\n\n")
    if result.unknown_classes:
        print(table([["Not learned, so left out:", some_of(result.unknown_classes, 8)]], 2))
    shares = 100 * result.confusion / result.confusion.sum(axis=1, keepdims=True).clip(1)
    title = f"Accuracy {result.accuracy:.1f}%"
    picture = absolute(arguments.picture or model.store.folder / "confusion.png")
    names = [clean_label(name) for name in model.class_names]
    try:
        write_bytes(picture, heatmap_png(shares, title, "True class", "Predicted", names))
    except CljaxError as error:
        cause = getattr(error.__cause__, "strerror", None) or "it is not writable"
        message = f"Cannot write {picture}: {cause}. Choose another place with --picture FILE."
        if arguments.picture:
            raise UserError(message) from error
        logger.warning("%s", message)
    else:
        print(f"Confusion picture: {picture}")
