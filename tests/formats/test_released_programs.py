"""Programs written against the first release keep working."""

import importlib
import subprocess
import sys

import pytest

import cljax
from cljax.compat import MOVED_MODULES
from cljax.config import resolve
from cljax.experiment.run_folder import default_workdir
from cljax.sweeps.plan import folder_name

# What that release's docs, notebooks and `__all__`s named, imported as they did.
PROGRAM = """
import cljax.methods.supervised
from cljax.evaluation.metrics import forgetting
from cljax.memory import Projector, Reservoir, orthogonal_projection, with_mean_inputs
from cljax.memory.fisher import fisher_sum
from cljax.memory.prototypes import Prototypes
from cljax.memory.teacher import Teacher
from cljax.methods import Forward, Rule, Setup, Supervised, der, supervised
from cljax.methods.er import er
from cljax.methods.replay import replay_rule
from cljax.methods.supervised import supervised_step
from cljax.objectives.classification import among
from cljax.training.experiment import prepare
import cljax.methods.tarc

assert callable(supervised) and callable(der.derpp) and callable(cljax.methods.tarc.tarc)
"""


def test_the_documented_imports_work_in_a_new_process():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


def test_a_moved_module_is_the_same_object_under_both_names():
    for old, new in MOVED_MODULES.items():
        assert importlib.import_module(old) is importlib.import_module(new)


@pytest.mark.parametrize(
    ("spec", "workdir", "name"),
    [
        ("tarc:sample", "runs/tarc-sample-a6b704", "er+tarc-sample-buffer200-dc55ba4f-seed0"),
        ("s2c2il:cifar10", "runs/s2c2il-cifar10-b7e5b3", "s2c2il-cifar10-562ca477-seed0"),
        (
            "co2l:split_mnist",
            "runs/co2l-split_mnist-f0ff25",
            "co2l-split_mnist-buffer200-3cf9223e-seed0",
        ),
        ("analytic:images", "runs/analytic-images-ea28c4", "analytic-images-3d5e00f1-seed0"),
    ],
)
def test_a_config_keeps_the_folders_that_it_had(spec, workdir, name):
    config = resolve(cljax.load_config(spec))
    assert (default_workdir(config), folder_name(config)) == (workdir, name)
