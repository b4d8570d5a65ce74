"""One declaration of a setting gives the flag, its range and the trainer's keyword."""

import inspect
from dataclasses import fields

import pytest
import torch

from diffperf import Trainer
from diffperf.commands.train_flags import parse_flags
from diffperf.objectives import IMM
from diffperf.runs.config import DEFAULTS, get_flag_name
from diffperf.runtime.settings import SettingError
from diffperf.training.settings import StepConfig, UpdateConfig
from tests.training.own_networks import MLP, POINTS


def test_the_signature_shows_every_keyword_with_the_default_of_its_flag():
    parameters = inspect.signature(Trainer).parameters
    assert list(parameters)[:2] == ["network", "objective"]
    assert {parameter.kind for parameter in list(parameters.values())[2:]} == {inspect.Parameter.KEYWORD_ONLY}
    shared = [field.name for kind in (StepConfig, UpdateConfig) for field in fields(kind)]
    differing = {name for name in shared if parameters[name].default != DEFAULTS[get_flag_name(name)]}
    assert "ema_decay" in shared and differing == {"seed"}


@pytest.mark.parametrize(("name", "value"), [("accumulate", 0), ("seed", -1), ("momentum", 1.0), ("augment", 2.0)])
def test_a_keyword_and_its_flag_have_one_range(name, value):
    with pytest.raises(SettingError, match=f"`{name}` must be") as keyword:
        Trainer(MLP(), IMM(), **{name: value})
    with pytest.raises(SettingError) as flag:
        parse_flags([f"--{name}={value}"])
    assert str(flag.value) == str(keyword.value)


def test_trainers_with_equal_settings_are_different_trainers():
    first, second = Trainer(MLP(), IMM()), Trainer(MLP(), IMM())
    assert first != second and len({first, second}) == 2


def test_only_images_can_be_flipped():
    with pytest.raises(SettingError, match="need images"):
        Trainer(MLP(), IMM(), flips=True).step(POINTS)


def test_an_optimizer_of_torchs_keeps_its_own_lr():
    network = MLP()
    trainer = Trainer(network, IMM(), optimizer=torch.optim.SGD(network.parameters()))
    with pytest.raises(AttributeError, match="param_groups"):
        trainer.lr = 0.1
    assert trainer.lr is None
