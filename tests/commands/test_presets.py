import pytest

from diffperf import train

EDM = {"optimizer": "adam", "precision": "fp32", "augment": "0.12", "flips": "False", "ema-ramp": "0.05"}
LARGE = {"channels": "128", "multipliers": "2 2 2", "blocks": "4", "attention": "16"}
TD = {"objective": "td", "lr": "0.0002", "td.lam": "0.5", "td.coupling": "markov", "td.family": "edm"}
PAPER_TD = TD | {"td.span": "1.0", "td.stride": "0.25", "td.weighting": "pair", "warmup-steps": "0", "labels": "False"}
IMM = {"objective": "imm", "batch-size": "4096", "lr": "0.0001", "ema-decay": "0.9999", "ema-ramp": "None"}
IMM |= {"imm.schedule": "fm", "imm.particles": "4", "imm.b": "4", "imm.kernel": "laplace", "imm.mapping": "eta"}
RECIPES = {
    "imm-cifar10": IMM
    | LARGE
    | {"dropout": "0.2", "optimizer": "radam", "precision": "tf32", "flips": "True", "augment": "0.12"}
    | {"imm.parameterization": "simple_edm", "imm.second-time": "identity", "imm.t-min": "0.006"}
    | {"imm.a": "1", "imm.k": "15", "imm.min-gap": "0.0", "steps": "1000000"},
    "imm-imagenet256": IMM
    | {"network": "dit-xl", "patch": "2", "optimizer": "adamw", "weight-decay": "0.0", "precision": "fp16"}
    | {"imm.parameterization": "euler_fm", "imm.second-time": "stride", "imm.t-min": "0.0", "imm.a": "2"}
    | {"imm.k": "12", "imm.min-gap": "0.0001", "labels": "True", "label-dropout": "0.1", "steps": "10000000"}
    | {"vae": "stabilityai/sd-vae-ft-ema", "latents": "imm"},
    "meanflow-cifar10": LARGE
    | {"objective": "meanflow", "batch-size": "1024", "optimizer": "adam", "lr": "0.0006", "dropout": "0.2"}
    | {"ema-decay": "0.9999", "ema-ramp": "None", "steps": "800000", "meanflow.time-scale": "1.0"},
    "edm-cifar10": EDM
    | LARGE
    | {"objective": "edm", "dropout": "0.13", "lr": "0.001", "batch-size": "512", "warmup-steps": "19531"}
    | {"steps": "390625", "parameters": "55,733,891"},
    "td-cifar10": EDM | LARGE | PAPER_TD | {"batch-size": "512", "steps": "390625", "parameters": "55,733,891"},
    "td-cifar10-released": EDM
    | LARGE
    | TD
    | {"td.span": "3", "td.stride": "0.2", "td.weighting": "student", "labels": "True", "warmup-steps": "19531"}
    | {"adam-eps": "1.28e-06"},
    "td-cifar10-small": EDM
    | PAPER_TD
    | {"dropout": "0.1", "batch-size": "256", "steps": "468750", "parameters": "6,990,467"},
}


@pytest.fixture
def dry_run(empty_working_directory, capsys, tmp_path):
    def run(flags):
        train.main(f"--dry-run {flags}".split())
        assert not any(tmp_path.iterdir())
        return dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines() if line)

    return run


@pytest.mark.parametrize("name", RECIPES)
def test_a_preset_is_the_published_recipe(name, dry_run):
    settings = dry_run(f"--preset {name}")
    assert {flag: settings[flag] for flag in RECIPES[name]} == RECIPES[name]


def test_flags_override_a_preset_even_with_the_plain_default(dry_run):
    settings = dry_run("--lr 0.002 --no-flips --preset imm-cifar10 --imm.k 10 --precision fp16 --data digits")
    assert [settings[flag] for flag in ("lr", "flips", "imm.k", "dropout")] == ["0.002", "False", "10.0", "0.2"]
    assert settings["imm.second-time"] == "stride" and settings["images"].startswith("1,797 of 1×8×8")


def test_schedules_that_are_stated_in_images_follow_the_batch_size(dry_run):
    settings = dry_run("--preset edm-cifar10 --batch-size 100")
    assert (settings["steps"], settings["warmup-steps"]) == ("2000000", "100000")
    assert float(settings["ema-decay"]) ** 5000 == pytest.approx(0.5)
    assert float(settings["adam-eps"]) * 3072 == pytest.approx(1e-8, abs=0)
