import pytest
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from functrain.core.config import plain_config


def test_a_policy_that_hydra_made_a_dict_of_is_refused_with_the_fix():
    limit = {"_target_": "functrain.policies.stop_after", "steps": 3}
    with pytest.raises(InstantiationException, match='_convert_="all"'):
        instantiate({"_target_": "functrain.chain", "_args_": [limit]})


def test_its_config_is_recorded_as_plain_resolved_values():
    config = OmegaConf.create({"width": 8, "net": {"sizes": [4, "${width}"]}})
    assert plain_config(config) == {"width": 8, "net": {"sizes": [4, 8]}}
