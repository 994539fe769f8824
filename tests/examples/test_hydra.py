import itertools

import pytest
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

import functrain as ft
from functrain.core.config import plain_config
from tests.runtime.programs import Program


def test_a_policy_that_hydra_made_a_dict_of_is_refused_with_the_fix():
    limit = {"_target_": "functrain.policies.stop_after", "steps": 3}
    with pytest.raises(InstantiationException, match='_convert_="all"'):
        instantiate({"_target_": "functrain.chain", "_args_": [limit]})


def test_its_config_is_recorded_as_plain_resolved_values():
    config = OmegaConf.create({"width": 8, "net": {"sizes": [4, "${width}"]}})
    assert plain_config(config) == {"width": 8, "net": {"sizes": [4, 8]}}


def test_a_config_may_give_the_three_ways_out_of_a_refusal(tmp_path):
    def start(*overrides):
        base = {"target": 0.0, "folder": str(tmp_path / "a"), "run": {"fresh": False, "accept": []}}
        cfg = OmegaConf.merge(base, OmegaConf.from_dotlist(list(overrides)))
        Program(steps=next(steps), target=cfg.target).run(cfg.folder, config=cfg, **cfg.run)

    steps = itertools.count(2)
    start()
    with pytest.raises(ft.errors.ProgramChanged, match=r'accept=\["config.target"\]'):
        start("target=1")
    start("target=1", "run.fresh=true")
    (fresh,) = tmp_path.glob("a-*")
    start("target=1", f"folder={fresh}")
    start("target=1", f"folder={ft.fork(tmp_path / 'a', tmp_path / 'b')}")
    start("target=1", "run.accept=[config.target]")
    start("target=1")
    assert [run.step for run in ft.history.compare(tmp_path).runs] == [8, 5, 6]
