"""Helpers to interrupt a run at a chosen save, and to compare what runs have saved."""

import itertools
import os

import numpy as np
from orbax.checkpoint import v1 as ocp
from support import tiny_config

from cljax.experiment import preparing
from cljax.experiment.checkpoints import Checkpoints
from cljax.experiment.run_folder import RunFolder


def comparable_config(method, source, overrides):
    """A tiny config whose runs can be compared between meshes.

    A bias in front of BatchNorm has a gradient of pure rounding error, which Adam scales up to full
    steps. So Adam barely moves here; its moments, which are compared, hold the gradients.
    """
    overrides = dict(overrides)
    if method.endswith("tarc"):
        overrides |= {"method.contrastive_learning_rate": 1e-7}
    if method in ("co2l", "simclr", "dgm"):
        overrides |= {"train.learning_rate": 1e-7}
    if method in ("co2l", "simclr"):
        overrides |= {"method.classifier_learning_rate": 1e-7}
    return tiny_config(method, source, overrides)


def final_state(folder):
    return preparing.final_state(RunFolder(folder))


def signal_after_save(count, signal_number, assign=setattr):
    """Makes this process signal itself after its `count`-th save."""
    save, saves = Checkpoints.save, itertools.count(1)

    def save_and_signal(checkpoints, *arguments):
        save(checkpoints, *arguments)
        checkpoints.wait()
        if next(saves) == count:
            os.kill(os.getpid(), signal_number)

    assign(Checkpoints, "save", save_and_signal)


def newest_checkpoint(workdir):
    checkpoints = Checkpoints(RunFolder(workdir).checkpoints)
    return checkpoints.path(checkpoints.numbers()[-1])


def saved_arrays(workdir):
    """The newest checkpoint's arrays by name, whatever devices wrote them."""
    path = newest_checkpoint(workdir)
    stored = ocp.metadata(path).metadata
    return ocp.load(path, {name: np.empty(x.shape, x.dtype) for name, x in stored.items()})


def assert_equal_up_to_rounding(actual, expected):
    """Counters and images must be equal. Floats may differ by 0.1% of the array's largest."""
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        if np.issubdtype(array.dtype, np.floating):
            limit = 1e-3 * np.abs(array).max(initial=0) + 1e-5
            np.testing.assert_allclose(actual[name], array, rtol=0, atol=limit, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], array, err_msg=name)
