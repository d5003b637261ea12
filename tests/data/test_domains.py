import numpy as np
import pytest
from PIL import Image
from support import tiny_config

import cljax
from cljax.experiment.preparing import prepare

SHADES = {"shop/cup": 10, "shop/pen": 200, "web/cup": 30, "web/pen": 220, "web/bag/new": 120}


def write(root, shades=SHADES):
    for folder, shade in shades.items():
        (root / folder).mkdir(parents=True)
        for index in range(5):
            Image.new("L", (6, 6), shade + index).save(root / folder / f"{index}.png")
    return root


def config_of(root, **fields):
    fields = {f"scenario.{name}": value for name, value in fields.items()}
    return tiny_config("er", root, {"scenario.kind": "domains", "scenario.num_tasks": 5} | fields)


def shades_of(examples, names):
    tens = examples.images()[:, 0, 0, 0] // 10 * 10
    return sorted(zip(np.array(names)[examples.labels], tens, strict=True))


def test_each_domain_is_a_task_over_the_same_classes(tmp_path):
    experiment = prepare(config_of(write(tmp_path)))
    (shop, web), names = experiment.tasks, experiment.spec.class_names
    assert names == ("bag", "cup", "pen")
    assert (shop.transformation, shop.classes, web.classes) == ("shop", (1, 2), (0, 1, 2))
    assert shades_of(shop.train, names) == [("cup", 10)] * 4 + [("pen", 200)] * 4
    assert shades_of(web.test, names) == [("bag", 120), ("cup", 30), ("pen", 220)]


def test_a_run_on_domains_in_a_given_order_predicts_classes(tmp_path):
    config = config_of(write(tmp_path / "data"), domain_order=("web", "shop"))
    results = cljax.train(config, tmp_path / "run")
    assert [task["transformation"] for task in results["tasks"]] == ["web", "shop"]
    assert results["task_il_accuracy"] is None and results["forward_transfer"] is not None
    assert cljax.load(tmp_path / "run").class_names == ["bag", "cup", "pen"]


def test_splits_above_the_domains_are_used(tmp_path):
    write(tmp_path / "train"), write(tmp_path / "test")
    tasks = prepare(config_of(tmp_path, domain_order=("shop",))).tasks
    assert [(len(task.train), len(task.test), task.classes) for task in tasks] == [(10, 10, (0, 1))]


@pytest.mark.parametrize(
    ("folders", "order", "message"),
    [
        (["cup", "pen"], (), "needs DOMAIN/CLASS/image"),
        (["shop/train/cup", "shop/test/cup", "web/train/cup"], (), "splits on top"),
        (SHADES, ("shap",), "Did you mean 'shop'"),
        (SHADES, ("web", "web"), "twice"),
    ],
)
def test_other_layouts_and_wrong_orders_are_named(tmp_path, folders, order, message):
    with pytest.raises(cljax.UserError, match=message):
        prepare(config_of(write(tmp_path, dict.fromkeys(folders, 9)), domain_order=order))
