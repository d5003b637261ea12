"""The figures that papers report, each with the settings that it was measured with.

A report shows a figure only beside a run with exactly those settings. They are the preset of the
figure's method and benchmark, overridden by the figure's `fields`.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cljax.errors import UserError
from cljax.reporting.settings import Settings, name_as_start, preset
from cljax.reporting.spread import Spread

TARC = "Bhat, Zonooz and Arani (2022)"
S2C2IL = "S²C²IL paper"
OWM = "Zeng et al. (2019)"
DER = "Buzzega et al. (2020)"
CO2L = "Cha, Lee and Shin (2021)"
ER_ACE = "Caccia et al. (2022)"
GDUMB = "Prabhu, Torr and Dokania (2020)"

# OWM and S²C²IL score all test images together. The other papers take the mean over tasks.
POOLED = "pooled_accuracy"

Fields = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Published:
    """One figure.

    Attributes:
      metric: a key of `results.json`, or `ANALYSIS/LABEL` for an analysis.
      protocols: sets of further fields, with each of which a run may stand beside the figure too.
    """

    fields: Fields
    metric: str
    value: Spread
    source: str
    note: str = ""
    protocols: Sequence[Fields] = ()

    def settings(self, protocol: Fields | None = None) -> Settings:
        fields = {**self.fields, **(protocol or {})}
        if "model.init_from" not in fields:
            return preset(fields)
        start = name_as_start(preset(fields.pop("model.init_from")))
        return preset(fields) | {"model.init_from": start}


def published_for(settings: Settings) -> list[Published]:
    """Returns the figures that were measured with exactly these settings."""
    found = []
    for figure in FIGURES:
        if all(figure.fields[key] == settings[key] for key in ("benchmark", "method.name")):
            with contextlib.suppress(UserError):  # then no run can have those settings
                if any(figure.settings(each) == settings for each in (None, *figure.protocols)):
                    found.append(figure)
    return found


def _method(name: str, buffer: int = 0, **fields: Any) -> dict[str, Any]:
    fields |= {"name": name} | ({"buffer_size": buffer} if buffer else {})
    return {f"method.{key}": value for key, value in fields.items()}


def _on(benchmark: str, tasks: int = 0) -> dict[str, Any]:
    return {"benchmark": benchmark} | ({"scenario.num_tasks": tasks} if tasks else {})


def _table(
    source: str,
    columns: Sequence[Fields],
    rows: Sequence[tuple[Fields, str]],
    metric: str = "final_accuracy",
    note: str = "",
    protocols: Sequence[Fields] = (),
) -> Iterator[Published]:
    """Yields the figures of one table in a paper.

    Args:
      source: the paper and the table.
      columns: the config fields of each column.
      rows: each row's config fields, and its cells as the paper prints them. An empty cell is "-".
      metric: what the cells measure.
      note: a caveat that the report prints with the figures.
      protocols: as in `Published`.
    """
    for fields, cells in rows:
        for column, cell in zip(columns, cells.split(), strict=True):
            if cell != "-":
                value = Spread(*map(float, cell.split("±")))
                yield Published({**column, **fields}, metric, value, source, note, protocols)


def _tarc() -> Iterator[Published]:
    class_il = [_on(name) for name in ("cifar10", "cifar100", "tiny_imagenet", "stl10")]
    oewc, si = _method("oewc"), _method("si")
    tarc_oewc, tarc_si = _method("tarc", base="oewc"), _method("tarc", base="si")
    er = {size: _method("er", size) for size in (200, 500, 5120)}
    tarc = {size: _method("tarc", size, base="er") for size in er}
    rows = [
        (_method("joint"), "91.55±0.51 70.56±0.28 59.77±0.47 78.51±2.98 96.52±0.12 82.05±0.62"),
        (_method("sgd"), "19.55±0.06 17.49±0.28 8.00±0.14 17.35±1.52 70.76±5.61 21.09±0.21"),
        (oewc, "- - - - 76.06±4.51 -"),
        (tarc_oewc, "- - - - 89.57±1.18 -"),
        (si, "- - - - 81.39±4.22 -"),
        (tarc_si, "- - - - 87.91±1.19 -"),
        (er[200], "47.71±2.69 21.28±0.84 8.57±0.16 44.33±1.12 85.18±0.83 52.36±1.92"),
        (tarc[200], "53.23±1.00 23.48±0.10 9.57±0.12 60.61±0.96 90.10±0.10 69.54±1.94"),
        (er[500], "61.97±1.77 27.85±0.39 10.33±0.24 58.07±1.06 88.03±0.94 66.27±2.82"),
        (tarc[500], "67.41±0.94 31.50±0.40 13.77±0.17 67.96±1.84 90.00±0.27 72.25±3.25"),
        (er[5120], "83.99±0.52 53.64±0.55 27.48±0.58 74.83±0.94 93.42±0.77 69.55±1.57"),
        (tarc[5120], "82.21±0.38 52.30±0.20 32.04±0.37 75.28±1.06 92.29±0.28 73.01±1.74"),
    ]
    yield from _table(f"{TARC}, Table 1", [*class_il, _on("rot_mnist"), _on("mnist360")], rows)

    transfers = [
        (er[200], "62.33±4.47", "-12.30±0.89"),
        (tarc[200], "75.65±2.06", "-1.37±0.09"),
        (er[500], "65.92±3.02", "-9.26±1.04"),
        (tarc[500], "76.01±1.52", "-1.51±0.20"),
        (er[5120], "73.07±1.37", "-3.61±0.73"),
        (tarc[5120], "78.79±1.50", "-0.11±0.14"),
        (oewc, "52.41±6.24", "-21.55±4.68"),
        (tarc_oewc, "74.05±2.02", "-1.56±1.22"),
        (si, "52.79±6.76", "-17.82±3.75"),
        (tarc_si, "71.81±0.99", "-1.40±1.09"),
    ]
    for index, metric in enumerate(("forward_transfer", "backward_transfer")):
        rows = [(fields, cells[index]) for fields, *cells in transfers]
        yield from _table(f"{TARC}, Table 2", [_on("rot_mnist")], rows, metric)

    start = {"model.init_from": _method("simclr") | _on("tiny_imagenet")}
    rows = [
        (er[200] | start, "49.27±0.87 22.57±0.39 8.67±0.10 56.71±0.62"),
        (er[500] | start, "62.32±1.19 29.05±0.14 10.17±0.15 60.90±0.33"),
        (er[5120] | start, "82.73±0.07 52.66±0.26 27.98±0.20 72.18±7.85"),
    ]
    note = "The paper does not give the pretraining's settings."
    yield from _table(f"{TARC}, Table 3", class_il, rows, note=note)

    rows, note = [(oewc, "19.73"), (tarc_oewc, "1.20")], "Its caption says: on clean MNIST."
    yield from _table(f"{TARC}, Figure 9", [_on("rot_mnist")], rows, "calibration/ECE", note)
    for figure, metric, of_er, of_tarc, note in [
        (4, "calibration/ECE", "32.76", "18.29", "The buffer is that of the other analyses."),
        (3, "corruptions/mCE", "84.24", "61.53", ""),
        (3, "corruptions/Relative mCE", "46.21", "28.94", ""),
    ]:
        rows = [(er[500], of_er), (tarc[500], of_tarc)]
        yield from _table(f"{TARC}, Figure {figure}", [_on("cifar10")], rows, metric, note)


def _s2c2il() -> Iterator[Published]:
    cifar10, svhn = _on("cifar10"), _on("svhn")
    columns = [cifar10, *(_on("cifar100", tasks) for tasks in (2, 5, 10)), svhn]
    # This paper runs OWM with its own kernel size and learning rate, not those of OWM's authors.
    owm = _method("owm") | {"model.kernel_size": 3, "train.learning_rate": 0.1}
    owm_cl, full = owm | {"method.smoothing": True}, _method("s2c2il")
    best_epoch = "Its authors' code keeps the epoch with the best test accuracy."

    last_epoch = {"method.weight_epochs": 0.0}
    rule = {"method.epoch_choice": "test"}
    code = rule | {
        "model.kernel_init": "pytorch",
        "model.mean": (0.4914, 0.4824, 0.4467),
        "model.std": (0.2471, 0.2435, 0.2616),
    }
    pretext = {"method.pretext_epochs": 20.0, "method.pretext_learning_rate": 1e-4}
    protocols = last_epoch, rule, code, code | pretext

    def table(where: str, columns: Sequence[Fields], *rows: tuple[Fields, str]) -> list[Published]:
        return list(_table(f"{S2C2IL}, {where}", columns, rows, POOLED, best_epoch, protocols))

    yield from table(
        "Table 1",
        columns,
        (owm, "55.71±0.49 40.30±0.65 33.17±0.79 29.86±0.33 73.50±0.81"),
        (owm_cl, "58.68±0.37 43.10±0.66 35.40±0.36 31.37±0.61 75.34±0.64"),
        (full, "61.64±0.57 43.98±0.65 35.59±0.49 31.93±0.54 77.53±0.53"),
    )
    yield from table(
        "Table 2",
        [_on("tiny_imagenet", tasks) for tasks in (5, 10, 20)],
        (owm, "19.00±0.28 16.05±0.27 14.30±0.32"),
        (_method("s2c2il", smoothing=False), "20.59±0.32 17.05±0.58 15.08±0.65"),
        (owm_cl, "21.12±0.42 17.56±0.33 15.54±0.12"),
        (full, "21.39±0.15 19.00±0.35 19.52±1.56"),
    )
    yield from table(
        "Table 3",
        [cifar10, svhn],
        (_method("s2c2il", pretext="rotation"), "57.59±0.43 76.22±0.23"),
        (_method("s2c2il", pretext="colourisation"), "56.66±0.92 76.10±0.69"),
    )
    yield from table(
        "Table 5",
        [cifar10],
        (_method("s2c2il", pretext_heads=1), "59.93±0.42"),
        (_method("s2c2il", pretext_heads=2), "60.82±0.72"),
    )
    without_sharing = "60.75±0.53 43.38±0.20 35.52±0.48 31.85±0.45 75.88±0.45"
    yield from table("Table 7", columns, (_method("s2c2il", weight_sharing=False), without_sharing))
    large = [_on("stl10"), _on("imagenet100")]
    yield from table("Section 5", large, (full, "49.26±0.38 23.87±0.31"))

    network = {
        "model.name": "convnet",
        "model.kernel_size": 3,
        "model.hidden": (1000, 1000),
        "model.use_bias": False,
    }
    rows = [
        (_method("ewc") | network, "31.40±2.21 27.58±1.64 18.42±1.53 13.28±0.91 34.22±3.83"),
        (
            _method("icarl", 2000) | network,
            "50.02±2.04 24.20±1.60 22.16±0.86 19.00±0.36 71.25±0.67",
        ),
        (_method("pass") | network, "- 43.15±0.31 34.89±0.75 24.03±0.74 -"),
        (_method("fetril") | network, "- 40.88±1.18 35.47±1.15 32.50±1.03 -"),
        (_method("dgm") | network, "50.53±0.46 28.23±0.75 25.43±0.14 24.09±0.19 73.01±0.77"),
        (_method("muc") | network, "- 33.86±0.72 28.05±1.22 22.07±0.9 -"),
        (_method("il2a") | network, "- 43.29±0.43 32.63±0.86 21.45±0.67 -"),
        (_method("ssre") | network, "- 41.06±0.87 36.82±0.7 31.35±1.0 -"),
    ]
    note = "The paper gives the network, and no other setting."
    yield from _table(f"{S2C2IL}, Table 1", columns, rows, POOLED, note)
    rows, note = [(_method("pgma") | network, "40.47")], "Quoted there from Hu et al. (2019)."
    yield from _table(f"{S2C2IL}, Table 1", [cifar10], rows, POOLED, note)
    rows = [
        (_method("icarl", 200), "7.53±0.79"),
        (_method("er", 200), "8.49±0.16"),
        (_method("agem", 200), "8.07±0.08"),
        (_method("der", 200), "11.87±0.78"),
        (_method("derpp", 200), "10.96±1.17"),
        (_method("co2l", 200), "13.88±0.42"),
        (_method("dualnet", 200), "9.53±0.53"),
        (_method("coca", 200), "12.78"),
    ]
    note = "Quoted there from other papers, with no buffer size; 200 is assumed."
    yield from _table(f"{S2C2IL}, Table 4", [_on("tiny_imagenet")], rows, note=note)
    yield from _table(OWM, [_on("disjoint_mnist")], [(_method("owm"), "94.36")], POOLED)
    yield from _table(OWM, [cifar10], [(_method("owm"), "52.83")], POOLED, best_epoch, protocols)


def _comparisons() -> Iterator[Published]:
    def sized(benchmark: str) -> list[Fields]:
        return [_on(benchmark) | {"method.buffer_size": size} for size in (200, 500)]

    agem, icarl, der, derpp = map(_method, ("agem", "icarl", "der", "derpp"))
    rate = "train.learning_rate"
    rows = [
        (agem | {rate: 0.1}, "81.91 -"),
        (der | {rate: 0.2}, "90.04 -"),
        (derpp | {rate: 0.1}, "90.43 -"),
    ]
    yield from _table(DER, sized("rot_mnist"), rows)
    rows = [(_method("oewc"), "77.35"), (_method("si"), "71.91")]
    yield from _table(DER, [_on("rot_mnist")], rows)
    rows = [
        (agem, "- 80.31 20.04 22.67"),
        (icarl, "- - 49.02 47.55"),
        (der, "- 92.24 61.93 70.51"),
        (derpp, "- 92.77 64.88 72.70"),
    ]
    note = "The protocol matches; the paper's learning rates and loss weights may differ."
    yield from _table(DER, sized("rot_mnist") + sized("cifar10"), rows, note=note)
    yield from _table(CO2L, sized("cifar10"), [(_method("co2l"), "65.57 74.26")], note=note)


def _pycil() -> Iterator[Published]:
    rows = [(_method("bic"), "51 49"), (_method("wa"), "52 56"), (_method("der_expand"), "59 62")]
    columns, note = [_on("cifar100_b0"), _on("cifar100_b50")], "Read from a plot, to about a point."
    return _table("PyCIL (Zhou et al., 2023)", columns, rows, POOLED, note)


def _online() -> Iterator[Published]:
    sized = [_on("cifar10_online") | {"method.buffer_size": size} for size in (200, 1000)]
    columns = [each | {"train.augment": augment} for augment in (False, True) for each in sized]
    rows = [
        (_method("er"), "26.7 38.7 40.3 49.4"),
        (_method("mir"), "29.7 43.3 41.8 49.3"),
        (_method("er_ace"), "42.6 52.2 43.4 53.7"),
    ]
    note = "The paper tunes each learning rate."
    yield from _table(ER_ACE, columns, rows, note=note)
    rows = [(_method("gdumb") | {"model.width": 64}, "35.0 61.2")]
    yield from _table(GDUMB, sized, rows, note="From the README of its authors' code.")


def _on_a_vit() -> Iterator[Published]:
    columns = [_on("cifar100_vit")]
    rows = [
        (_method("simplecil"), "83.4"),
        (_method("aper"), "87.8"),
        (_method("ranpac"), "92.2"),
        (_method("ranpac", features=0), "90.6"),
        (_method("ranpac", adapter_width=0), "89.0"),
        (_method("ranpac", adapter_width=0, features=0), "87.0"),
        (_method("joint"), "93.8"),
    ]
    note = "From its authors' repository. Their joint training has its own budget."
    yield from _table("McDonnell et al. (2023)", columns, rows, note=note)
    yield from _table("Goswami et al. (2023)", columns, [(_method("fecam"), "85.7")])
    note = "Quoted by Mammoth. It uses Google's first checkpoint, and each batch votes on prompts."
    rows = [(_method("l2p"), "83.83"), (_method("dualprompt"), "86.51")]
    yield from _table("Wang et al. (2022)", columns, rows, note=note)
    yield from _table("Smith et al. (2023)", columns, [(_method("coda_prompt"), "86.25")])
    yield from _table("Zhang et al. (2023)", columns, [(_method("slca"), "91.53")])


FIGURES = (*_tarc(), *_s2c2il(), *_comparisons(), *_pycil(), *_online(), *_on_a_vit())
