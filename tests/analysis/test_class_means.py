"""The control that scores a finished run by its buffer's class means."""

import numpy as np
import pytest
from by_hand import dense, on_host, unit
from support import tiny_config

import cljax
from benchmarks.class_means import accuracy_of
from cljax.experiment.preparing import final_state
from cljax.experiment.run_folder import RunFolder


def test_a_run_is_scored_by_the_nearest_mean_of_its_stored_images(digits, tmp_path):
    own_head = cljax.train(tiny_config("er", digits), tmp_path)["final_accuracy"]
    folder = RunFolder(tmp_path)
    state = final_state(folder)
    layers, stored = on_host(state.params["backbone"]), state.memory["buffer"].rows

    def features(images):
        rows = images.reshape(len(images), -1) / 255
        for name in ("dense0", "dense1"):
            rows = np.maximum(dense(layers[name], rows), 0)
        return unit(rows)

    rows, labels = features(np.asarray(stored["images"])), np.asarray(stored["labels"])
    means = unit(np.stack([rows[labels == digit].mean(0) for digit in range(4)]))
    with np.load(digits) as data:
        right = (features(data["x_test"]) @ means.T).argmax(1) == data["y_test"]
    assert accuracy_of(folder) == pytest.approx(100 * right.mean())
    assert own_head != pytest.approx(100 * right.mean())
