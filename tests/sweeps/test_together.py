"""Seeds that share one program."""

import signal

import pytest
from saves import assert_equal_up_to_rounding, saved_arrays, signal_after_save
from support import tiny_config

import cljax
from cljax.errors import Interrupted
from cljax.experiment import seeds
from cljax.experiment.run_folder import RunFolder
from cljax.io.storage import read_json
from cljax.sweeps import runner
from cljax.sweeps.definition import Block, Sweep
from cljax.sweeps.plan import plan

SEEDS = (3, 4)


@pytest.mark.parametrize(("method", "resident_mb"), [("er", 512), ("oewc", 0)])
def test_seeds_end_as_they_do_alone_and_resume_alone(
    digits, tmp_path, monkeypatch, method, resident_mb
):
    fields = {"scenario.kind": "rotated", "run.resident_mb": resident_mb}
    configs = [tiny_config(method, digits, fields | {"seed": seed}) for seed in SEEDS]

    def runs(name):
        return [(config, RunFolder(tmp_path / f"{name}{config.seed}")) for config in configs]

    with monkeypatch.context() as patch:
        sizes, train = [], seeds.train_to_the_end
        patch.setattr(seeds, "train_to_the_end", lambda *a: sizes.append(len(a[1])) or train(*a))
        seeds.run_together(runs("together"))
        signal_after_save(1, signal.SIGTERM, patch.setattr)
        with pytest.raises(Interrupted):
            seeds.run_together(runs("stopped"))
    assert sizes == [2, 2]

    for config in configs:
        alone, together, stopped = (
            tmp_path / f"{name}{config.seed}" for name in ("alone", "together", "stopped")
        )
        assert saved_arrays(stopped)
        expected = cljax.train(config, alone)["accuracy_matrix"]
        for workdir in (together, stopped):
            assert cljax.train(config, workdir)["accuracy_matrix"] == expected
            assert_equal_up_to_rounding(saved_arrays(workdir), saved_arrays(alone))


def test_a_seed_that_diverges_is_named_and_the_other_finishes(digits, tmp_path):
    (tmp_path / "unlucky.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "from cljax.methods import Rule, supervised\n"
        "from cljax.backends.keys import addressed_key\n"
        "def unlucky(setup):\n"
        "    method = supervised(setup, Rule(penalty=lambda state, _: state.memory['luck']))\n"
        "    def init(key):\n"
        "        luck = jnp.where(key == addressed_key(jnp.uint32(4), 'init'), jnp.nan, 0)\n"
        "        return method.init(key).with_memory(luck=luck)\n"
        "    return method.replace(init=init)\n"
    )
    fixed = {
        "method.name": f"{tmp_path / 'unlucky.py'}:unlucky",
        "data.source": str(digits),
        "scenario.num_tasks": "2",
        "train.max_steps": "2",
    }
    jobs = plan(Sweep((Block(("sgd",)),), seeds=SEEDS, fixed=fixed), str(tmp_path / "runs"))
    (failure,) = runner.run_jobs(jobs, runner.together)
    assert failure.job.config.seed == 4
    assert "nan" in failure.reason
    assert read_json(jobs[0].folder.results)["config"]["seed"] == 3
