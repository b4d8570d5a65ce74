"""What every objective owns: its settings, checks and samplers, and how it calls the networks."""

import json
import re
from dataclasses import asdict
from pathlib import Path

import pytest

import diffperf
from diffperf.objectives import GMMN, IMM, TD, Consistency, MeanFlow
from diffperf.objectives.registry import OBJECTIVES, SETTINGS_GROUPS
from diffperf.runtime.settings import SettingError
from tests.training.own_networks import MLP, POINTS, Slope


@pytest.mark.parametrize("kind", OBJECTIVES.values())
def test_an_objective_is_rebuilt_from_its_stored_settings(kind):
    objective = kind(sigma_data=0.7).with_defaults(precisions=["fp16"], batch_size=8)
    stored = json.loads(json.dumps(asdict(objective.settings()) if kind.group else {}))
    assert kind(**stored, sigma_data=0.7) == objective == objective.with_defaults()
    assert kind.group is None or isinstance(objective.settings(), SETTINGS_GROUPS[kind.group])
    assert objective.prediction_settings()["sigma_data"] == 0.7 and objective.list_unused_settings() == []


def test_defaults_follow_the_precision_the_batch_and_the_family():
    half, full = (IMM().with_defaults(precisions=[name]) for name in ("fp16", "fp32"))
    assert (half.min_gap, half.second_time, full.min_gap, full.second_time) == (1e-4, "stride", 0, "stride")
    assert [GMMN().with_defaults(batch_size=size).particles for size in (8, 64, None)] == [8, 32, 32]
    assert Consistency().with_defaults().kernel == "pseudo_huber"
    assert [TD(family=family).with_defaults().stride for family in ("vp", "ddim")] == [0.25, 1]


def test_settings_without_effect_are_listed():
    assert IMM(c=1).list_unused_settings() == ["c"] and Consistency(c=1).list_unused_settings() == []
    assert GMMN(k=3).list_unused_settings() == ["k"] and TD(family="ddpm", grid_steps=9).list_unused_settings() == [
        "grid_steps"
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: IMM(t_min=0.9), "--imm.t-min must be between 0 and 0.5, not 0.9"),
        (lambda: IMM(k=float("nan")), "--imm.k must be"),
        (lambda: IMM(sigma_data=0), "--sigma-data must be positive"),
        (lambda: IMM(kernel="gauss"), "--imm.kernel must be one of laplace"),
        (lambda: IMM(schedule=None), "--imm.schedule must be one of fm"),
        (lambda: IMM(parameterization="euler_fm", schedule="cosine"), "euler_fm needs --imm.schedule fm"),
        (lambda: Consistency(particles=2), "--imm.particles 1"),
        (lambda: TD(family="ddpm", span=1.5), "--td.span and --td.stride must be integers"),
        (lambda: TD(family="ve", span=17), "at most the grid's 17 steps"),
        (lambda: IMM(target="limit"), "--imm.target must be one of pass, tangent"),
        (lambda: IMM(time_scale=0), "--imm.time-scale must be positive"),
        (lambda: MeanFlow(equal_share=1), "--meanflow.equal-share must be at least 0 and below 1"),
        (lambda: MeanFlow().count_network_calls(eta=1), "--eta does not apply"),
        (lambda: TD(eta=0.5), "--td.eta applies"),
        (lambda: IMM().count_network_calls(sampler="heun"), "--sampler must be one of pushforward, restart"),
        (lambda: IMM().count_network_calls(churn=1), "--churn does not apply"),
        (lambda: TD().count_network_calls(0), "--steps must be at least 1"),
        (lambda: Consistency().count_network_calls(2, "pushforward"), "no flow map"),
        (lambda: GMMN().count_network_calls(2), "no flow map"),
    ],
)
def test_a_bad_setting_is_named_as_a_flag(build, message):
    with pytest.raises(SettingError) as caught:
        build()
    assert message in caught.value.format_with_flags()


def test_default_samplers_have_the_expected_nfe():
    calls = {name: kind().count_network_calls() for name, kind in OBJECTIVES.items()}
    assert calls.items() >= {"imm": 2, "td": 35, "edm": 35, "consistency": 2, "gmmn": 1}.items()
    assert [TD(family=family).count_network_calls() for family in ("ve", "ddim")] == [250, 50]


def test_nothing_outside_the_objectives_compares_their_names():
    package, names = Path(diffperf.__file__).parent, "|".join(OBJECTIVES)
    comparison = re.compile(rf"""objective (==|!=|in|not in) \(?"({names})"|isinstance\([\w.]*objective, (?!Obj)""")
    assert [path.name for path in package.rglob("*.py") if comparison.search(path.read_text(encoding="utf-8"))] == []


def test_a_custom_objective_may_override_the_passes_and_the_sampler():
    trainer = diffperf.Trainer(MLP(times=1), Slope(), lr=0.05)
    for _ in range(80):
        trainer.step(POINTS)
    late, early = (trainer.sample(POINTS, sampler_options={"time": time}) for time in (1.0, 0.0))
    assert (late - early - 1).abs().max() < 0.2
