import pytest

import cljax
from cljax import UserError
from cljax.cli.arguments import split_overrides
from cljax.config import resolve
from cljax.config.benchmarks import BENCHMARKS
from cljax.config.schema import flatten


def typed(*arguments, spec="tarc"):
    others, overrides = split_overrides(arguments)
    assert not others
    return flatten(resolve(cljax.load_config(spec, overrides)))


@pytest.mark.parametrize(
    ("arguments", "path", "value"),
    [
        (["--config.seed=3"], "seed", 3),
        (["--config.seed", "3"], "seed", 3),
        (["--config.train.epochs=10"], "train.epochs", 10.0),
        (["--config.train.learning_rate=1e-3"], "train.learning_rate", 0.001),
        (["--config.model.use_bias", "False"], "model.use_bias", False),
        (["--config.model.use_bias=0"], "model.use_bias", False),
        (["--config.train.augment", "--config.seed=1"], "train.augment", True),
        (["--config.model.hidden=(8, 4)"], "model.hidden", (8, 4)),
        (["--config.model.hidden=[8]"], "model.hidden", (8,)),
        (["--config.model.hidden=8,4"], "model.hidden", (8, 4)),
        (["--config.data.source=2024"], "data.source", "2024"),
        (["--config.data.source=a=b"], "data.source", "a=b"),
    ],
)
def test_an_override_gets_its_fields_type(arguments, path, value):
    actual = typed(*arguments)[path]
    assert (actual, type(actual)) == (value, type(value))


def test_a_class_order_takes_names_and_indices():
    fields = typed("--config.scenario.class_order=(cat,2,'sea lion',007)", spec="er:cifar10")
    assert fields["scenario.class_order"] == ("cat", 2, "sea lion", "007")


@pytest.mark.parametrize(
    ("spec", "arguments", "rate"),
    [
        ("tarc:rot_mnist", [], 0.2),
        ("tarc:rot_mnist", ["--config.method.base=si"], 0.1),
        ("er:split_mnist", [], 0.01),
        ("er:split_mnist", ["--config.method.buffer_size=500"], 0.1),
        ("tarc:stl10", ["--config.method.buffer_size=500"], 0.03),
    ],
)
def test_the_published_rate_follows_the_base_and_the_buffer(spec, arguments, rate):
    assert typed(*arguments, spec=spec)["train.learning_rate"] == rate


@pytest.mark.parametrize("benchmark", BENCHMARKS)
def test_each_benchmark_has_a_sound_config(benchmark):
    assert typed(spec=f"tarc:{benchmark}")["data.source"] == BENCHMARKS[benchmark].source


@pytest.mark.parametrize(
    ("source", "benchmark", "message"),
    [
        ("def get_config(:", "", "cannot be imported"),
        ("", "", "defines no get_config"),
        ("def get_config(): return {}", "", "must return a ConfigDict"),
        ("def get_config(): pass", ":cifar10", "takes no benchmark"),
        (
            "import cljax\n"
            "def get_config(): c = cljax.make_config('er'); c.train.epoch = 3; return c",
            "",
            "Did you mean 'train.epochs'",
        ),
    ],
)
def test_a_mistake_in_a_config_file_is_named(source, benchmark, message, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        resolve(cljax.load_config(f"{tmp_path / 'mine.py'}{benchmark}"))
