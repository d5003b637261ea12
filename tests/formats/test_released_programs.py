"""Programs that follow the released manual keep working."""

import subprocess
import sys

import pytest

import cljax
from cljax.config import resolve
from cljax.experiment.run_folder import default_workdir
from cljax.sweeps.plan import folder_name

# All that the release's manual, notebooks and examples import or name.
PROGRAM = """
import cljax

cljax.core.Method, cljax.data.augment, cljax.memory.prototypes.Prototypes
cljax.models.network.Network, cljax.steps.exemplars, cljax.steps.fisher.fisher_sum
cljax.steps.patch_features, cljax.steps.teacher.Teacher, cljax.training.hosts.joined

from cljax.config import resolve
from cljax.core import Batch
from cljax.data.augment import contrastive_view, crop_and_flip, random_turns, to_float
from cljax.data.sources import bundled
from cljax.experiment.preparing import prepare
from cljax.memory import Projector, Reservoir, orthogonal_projection, with_mean_inputs
from cljax.methods import Forward, Rule, Setup, Supervised, chain, er, oewc, supervised, tarc
from cljax.methods import with_buffer_head, with_turn_average, with_weight_average
from cljax.models.network import eval_forward, train_forward, with_heads
from cljax.models.smoothing import gaussian_blur
from cljax.objectives import cross_entropy, masked_mean, quadratic_penalty, rotation_loss
from cljax.objectives import stochastic_labels, supcon_loss
from cljax.steps.replay import replay_rule
from cljax.testing import SmallConvNet, check_method, digit_tasks

assert callable(supervised) and callable(er)
"""


def test_the_documented_imports_work_in_a_new_process():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)


@pytest.mark.parametrize(
    ("spec", "workdir", "name"),
    [
        ("tarc:sample", "runs/tarc-sample-a6b704", "er+tarc-sample-buffer200-dc55ba4f-seed0"),
        (
            "s2c2il:cifar10",
            "runs/s2c2il-cifar10-b7e5b3",
            "s2c2il-cifar10-weight_epochs=0.0-562ca477-seed0",
        ),
        (
            "co2l:split_mnist",
            "runs/co2l-split_mnist-f0ff25",
            "co2l-split_mnist-buffer200-3cf9223e-seed0",
        ),
        ("analytic:images", "runs/analytic-images-ea28c4", "analytic-images-3d5e00f1-seed0"),
    ],
)
def test_a_config_keeps_the_folders_that_it_had(spec, workdir, name):
    # A sweep finds a run by its stored config, so the name may show a change from the preset.
    earlier_preset = {"method.weight_epochs": 0} if spec.startswith("s2c2il") else {}
    config = resolve(cljax.load_config(spec, earlier_preset))
    assert (default_workdir(config), folder_name(config)) == (workdir, name)
