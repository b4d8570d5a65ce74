import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

from diffperf.data import batches as batches_module
from diffperf.data.batches import convert_to_float_images, open_batches, read_in_order
from diffperf.data.dataset import ArrayDataset, UnreadableDataError
from diffperf.data.held_out import split_held_out
from diffperf.data.sources import open_dataset
from tests.data.files import encode_image, get_grey_levels, make_noise, read_batches, write_directory, write_zip

CPU = torch.device("cpu")


class RecordingDataset(ArrayDataset):
    """Image i holds the value i. With `on_read`, workers read it."""

    def __init__(self, count, on_read=None):
        super().__init__(np.arange(count, dtype=np.float32).reshape(-1, 1, 1, 1), np.arange(count))
        self.on_read, self.reads = on_read, []

    def is_cheap(self, batch_size, unused_count=0):
        return self.on_read is None

    def read(self, indices):
        self.reads += indices.tolist()
        for index in indices if self.on_read else ():
            self.on_read(index)
        return super().read(indices)


def order(count, seed=0, epochs=1):
    return np.concatenate([np.random.default_rng([seed, epoch]).permutation(count) for epoch in range(epochs)])


@pytest.mark.parametrize("size", [2, 25])
def test_each_epoch_shows_every_image_once_in_a_new_order(size):
    epochs = torch.cat([batch.x0 for batch in read_batches(RecordingDataset(10), 50 // size, batch_size=size)]).reshape(
        5, 10
    )
    assert torch.equal(epochs.sort().values, torch.arange(10.0).expand(5, 10))
    assert len(epochs.unique(dim=0)) == 5
    assert not torch.equal(read_batches(RecordingDataset(10), 1, batch_size=10, seed=1)[0].x0.flatten(), epochs[0])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("channels", "workers"), [(1, 0), (3, 2)])
def test_order_values_and_layout_are_those_that_released_runs_resume_by(channels, workers, device):
    images, labels = make_noise(11, channels, 5, 6), make_noise(11)
    dataset = ArrayDataset(images, labels)
    dataset.is_cheap = lambda *_: not workers
    taken = read_batches(dataset, 6, batch_size=8, seed=7, first=2, workers=workers, device=torch.device(device))
    for batch, indices in zip(taken, order(11, 7, epochs=6)[16:64].reshape(6, 8), strict=True):
        assert torch.equal(batch.x0, torch.from_numpy(images[indices]).to(device).float() / 127.5 - 1)
        assert batch.x0.stride() == (30 * channels, 1, 6 * channels, channels)
        assert batch.labels.dtype == torch.int64 and batch.labels.tolist() == labels[indices].tolist()


def test_as_images_gives_what_the_network_sees():
    images = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    (batch,) = read_batches(ArrayDataset(images), 1, batch_size=1)
    assert np.array_equal(convert_to_float_images(images), batch.x0.numpy()) and batch.labels is None


def test_a_rank_reads_only_its_part_of_each_batch():
    parts = order(600).reshape(-1, 3, 2)
    for rank in range(3):
        dataset = RecordingDataset(600)
        taken = read_batches(dataset, 4, batch_size=6, first=1, rank=rank, ranks=3)
        assert [batch.x0.flatten().tolist() for batch in taken] == parts[1:5, rank].tolist()
        assert dataset.reads == parts[1:5, rank].ravel().tolist()
    with pytest.raises(ValueError, match="4 processes"):
        read_batches(RecordingDataset(6), 1, batch_size=6, ranks=4)


def test_held_out_samples_leave_the_order_that_released_runs_resume_by():
    held = np.sort(np.random.default_rng(0).choice(40, 7, replace=False))
    training, held_out = split_held_out(RecordingDataset(40), 7)
    expected = np.delete(np.arange(40), held)[order(33, epochs=2)]
    assert torch.cat([batch.labels for batch in read_batches(training, 11, batch_size=6)]).tolist() == expected.tolist()
    assert held_out.read(np.arange(7)).ravel().tolist() == held.tolist()


@pytest.mark.parametrize(("total", "waiting_positions"), [(None, [2, 4]), (1, [0, 1])])
def test_workers_read_concurrently_ahead_of_the_consumer_or_within_one_batch(total, waiting_positions):
    barrier = multiprocessing.get_context("fork").Barrier(2, timeout=60)
    dataset = RecordingDataset(50, lambda index: index in order(50)[waiting_positions] and barrier.wait())
    taken = read_batches(dataset, 3, batch_size=2, workers=2, total=total)
    assert torch.cat([batch.labels for batch in taken]).tolist() == order(50)[: 2 * (total or 3)].tolist()
    assert not dataset.reads


def test_a_worker_error_keeps_its_type_and_message_and_comes_with_its_batch():
    def on_read(index):
        if index == order(50)[9]:
            raise UnreadableDataError("7.png is damaged")

    with open_batches(RecordingDataset(50, on_read), batch_size=4, seed=0, first=0, device=CPU) as stream:
        assert next(stream).labels.tolist() + next(stream).labels.tolist() == order(50)[:8].tolist()
        with pytest.raises(UnreadableDataError, match=r"^7\.png is damaged$"):
            next(stream)


def test_large_batches_cross_shared_memory_and_survive_its_exhaustion(monkeypatch):
    def raise_no_space(tensor):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(batches_module, "_MAX_PIPE_BYTES", 0)
    dataset = RecordingDataset(9, lambda index: None)
    (shared,) = read_batches(dataset, 1, batch_size=9, workers=1)
    monkeypatch.setattr(torch.Tensor, "share_memory_", raise_no_space)
    with pytest.warns(UserWarning, match="No space left"):
        (repeated,) = read_batches(dataset, 1, batch_size=9, workers=1)
    assert shared.x0.flatten().tolist() == repeated.x0.flatten().tolist() == list(order(9))


def test_workers_ignore_termination_signals_and_exit_even_in_the_middle_of_a_task():
    dataset, state = (
        RecordingDataset(50, lambda index: index == order(50)[12] and signal.pause()),
        torch.get_rng_state(),
    )
    with open_batches(dataset, batch_size=2, seed=0, first=0, device=CPU, workers=2) as stream:
        taken = [next(stream)]
        workers = multiprocessing.active_children()
        for worker in workers:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
                os.kill(worker.pid, number)
        taken += [next(stream) for _ in range(5)]
    assert torch.cat([batch.labels for batch in taken]).tolist() == order(50)[:12].tolist()
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_workers_exit_when_their_parent_is_killed():
    program = """
import signal
from diffperf.data.workers import map_in_workers
with map_in_workers(bytes, [2**22] * 8, 2) as results:
    print(len(next(results)), flush=True)
    signal.pause()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        workers = psutil.Process(process.pid).children()
        process.kill()
        assert len(workers) == 2
        assert process.communicate(timeout=4)[0] == b""  # The pipe closes when the last worker has exited.


@pytest.mark.parametrize("write_files", [write_directory, write_zip])
def test_workers_fill_one_cache_and_then_stop(write_files, tmp_path, monkeypatch):
    monkeypatch.setattr("diffperf.data.dataset._ROWS_IN_FINGERPRINT", 1)
    monkeypatch.setattr("diffperf.data.image_files._MAX_EAGER_BYTES", 0)
    images = make_noise(100, 64, 64)
    images[:, 0, 0] = np.arange(100)
    files = {f"{index:03}.png": encode_image(image) for index, image in enumerate(images)}
    training, _ = split_held_out(open_dataset(write_files(tmp_path, files)), 4)
    with open_batches(training, batch_size=8, seed=0, first=0, device=CPU, workers=2) as stream:
        taken = [next(stream)]
        assert len(multiprocessing.active_children()) == 2
        taken += [next(stream) for _ in range(23)]
        assert not multiprocessing.active_children()
    indices = np.ravel([get_grey_levels(batch) for batch in taken])
    assert np.array_equal(indices, np.unique(indices)[order(96, epochs=2)])
    assert np.array_equal(torch.cat([batch.x0 for batch in taken])[:, 0], convert_to_float_images(images[indices]))


def test_an_array_in_memory_starts_no_worker():
    with open_batches(
        ArrayDataset(make_noise(600, 3, 32, 32)), batch_size=512, seed=0, first=0, device=CPU, workers=2
    ) as stream:
        assert len(next(stream).x0) == 512 and not multiprocessing.active_children()


def test_in_order_gives_every_row_once():
    assert [rows.ravel().tolist() for rows in read_in_order(RecordingDataset(7, lambda index: None), 3)] == [
        [0, 1, 2],
        [3, 4, 5],
        [6],
    ]
