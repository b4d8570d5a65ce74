"""The commands on a factory that returns an IterableDataset."""

from pathlib import Path

from torch.testing import assert_close

from diffperf.evaluation.results import read_results
from tests.runs.helpers import score, state, train
from tests.training.commands import assert_rejected

STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((torch.rand(1, 4, 4) * 2 - 1, index % 2) for index in range(20))

Other = Stream
"""


def test_run_on_a_stream_resumes_exactly_and_is_evaluated(own_code, capsys):
    Path("mine.py").write_text(Path("mine.py").read_text() + STREAM)
    flags = "--data mine:Stream --labels"
    train(f"{flags} --dry-run")
    assert "a stream of 1×4×4, in 2 classes" in capsys.readouterr().out
    train(f"{flags} --steps 5 --out whole")
    train(f"{flags} --steps 2 --out resumed")
    assert_rejected(
        train, "--data mine:Other --steps 5 --resume --out resumed", "stream mine:Stream.*--accept-changed-data"
    )
    train(f"{flags} --steps 5 --resume --out resumed")
    assert_close(state("resumed"), state("whole"), rtol=0, atol=0)
    score("whole --data mine:Stream")
    assert read_results(Path("whole"))[0]["samples"] == 20
